/* The symbols that MinGW's static runtime adds to ucrtbase.dll, for a library that is never run. */
int _fltused;
void DllMainCRTStartup(void) {}
void ___chkstk_ms(void) {}
void __fpclassify(void) {}
void __fpclassifyf(void) {}
void __isnan(void) {}
void __isnanf(void) {}
void snprintf(void) {}
