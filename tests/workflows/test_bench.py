import gpiqa_ort


def test_threads_and_prompt_lengths_accept_a_single_integer(llama):
    results = gpiqa_ort.bench(
        llama, threads=1, prompt_lengths=4, new_tokens=2, repeats=1, languages="eng_latn"
    )
    assert [(row["threads"], row["prompt_tokens"]) for row in results["measurements"]] == [(1, 4)]
