from gpiqa_ort.cli.main import main

main()
