"""Compile a pretrained sentence encoder with braze, check it against eager, and time both."""

import statistics
import time

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How can I make my model run faster?"
ANSWERS = [
    "A compiler fuses operations, so the network takes less time.",
    "Brazing joins two metals with a molten filler.",
    "The train to the coast leaves at nine.",
]


def milliseconds(functions, tokens):
    """The median time of a call of each. They take turns, so that noise falls on all alike."""
    rounds = [[] for _ in functions]
    for _ in range(15):
        for function, times in zip(functions, rounds, strict=True):
            start = time.perf_counter()
            for _ in range(5):
                function(tokens).cpu()  # waits for the GPU
            times.append((time.perf_counter() - start) / 5 * 1000)
    return [statistics.median(times) for times in rounds]


@torch.no_grad()
def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(MODEL).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = dict(tokenizer([QUESTION, *ANSWERS], padding=True, return_tensors="pt").to(device))

    def embed(tokens):
        words = model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)
        return F.normalize(words.sum(1), dim=-1)

    compiled = torch.compile(embed, backend="braze", fullgraph=True)

    print(f"Compiling {MODEL} for {device} ...", flush=True)
    start = time.perf_counter()
    got = compiled(tokens)
    print(f"The first call took {time.perf_counter() - start:.1f} s.")

    want = embed(tokens)
    torch.testing.assert_close(got, want)
    print(f"The result matches eager: the largest difference is {(got - want).abs().max():.1e}.")

    print(f"\nSimilarity to {QUESTION!r}:")
    for score, answer in zip((got[1:] @ got[0]).tolist(), ANSWERS, strict=True):
        print(f"  {score:5.2f}  {answer}")

    eager_ms, braze_ms = milliseconds([embed, compiled], tokens)
    print(f"\neager {eager_ms:.2f} ms, braze {braze_ms:.2f} ms a call")
    print(f"Speed-up: {eager_ms / braze_ms:.2f}x")


if __name__ == "__main__":
    main()
