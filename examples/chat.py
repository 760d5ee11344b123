"""Package a pretrained chat model, and hold two conversations at once over one copy of its weights.

One program does both prefill and decoding, since it takes any number of new tokens up to CHUNK.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import braze

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256  # tokens in a conversation
CHUNK = 32  # tokens in a call
REPLY = 24  # tokens in a reply
CONVERSATIONS = [
    ["What is the capital of France?", "And of Italy?"],
    ["Explain in one sentence what a compiler does.", "Name one."],
]


class NextToken(torch.nn.Module):
    """Takes the tokens that are new, and gives the logits of the next one.

    The cache of keys and values is in buffers, so each state of the package gets its own.
    """

    FIELDS = ("keys", "values", "cumulative_length")

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.layers = torch.nn.ModuleList()
        for layer in self.empty_cache().layers:
            self.layers.append(holder := torch.nn.Module())
            for field in self.FIELDS:
                holder.register_buffer(field, getattr(layer, field), persistent=False)

    def empty_cache(self):
        config, dtype, device = self.model.config, self.model.dtype, self.model.device
        cache = StaticCache(config, max_cache_len=CONTEXT)
        cache.early_initialization(1, config.num_key_value_heads, config.head_dim, dtype, device)
        return cache

    def forward(self, ids):
        cache = self.empty_cache()  # for its structure; its tensors are replaced
        for layer, holder in zip(cache.layers, self.layers, strict=True):
            for field in self.FIELDS:
                setattr(layer, field, getattr(holder, field))
        return self.model(ids, past_key_values=cache, logits_to_keep=1).logits[0, -1]


@torch.no_grad()
def package(model, path):
    example = torch.zeros(1, 8, dtype=torch.long)
    length = torch.export.Dim.DYNAMIC(min=1, max=CHUNK)
    program = torch.export.export(NextToken(model), (example,), dynamic_shapes=({1: length},))
    return braze.package(program, path)


def generate(state, new, stop):
    """The reply to the `new` tokens. Afterwards `state` has seen all of it but its last token."""
    for chunk in torch.tensor([new]).split(CHUNK, dim=1):  # prefill
        logits = state(chunk)
    reply = [int(logits.argmax())]
    while reply[-1] != stop and len(reply) < REPLY:  # decoding
        reply.append(int(state(torch.tensor([reply[-1:]])).argmax()))
    return reply


def converse(state, turns, stop):
    """The tokens of the reply to each turn. The state remembers the earlier ones."""
    if sum(len(turn) + REPLY for turn in turns) > CONTEXT:
        raise ValueError(f"this conversation may not fit in {CONTEXT} tokens")
    replies, unseen = [], []
    for turn in turns:
        replies.append(generate(state, unseen + turn, stop))
        unseen = replies[-1][-1:]
    return replies


def converse_in_eager(model, turns, stop):
    replies, history = [], []
    for turn in turns:
        ids = torch.tensor([history + turn])
        settings = {"max_new_tokens": REPLY, "do_sample": False, "eos_token_id": stop}
        history = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
        replies.append(history[ids.shape[1] :])
    return replies


def tokenize(tokenizer, questions):
    """The tokens of each turn. Only the first has the system prompt."""

    def text(question):
        messages = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    first, *later = map(text, questions)
    user = "<|im_start|>user"
    return [tokenizer.encode(x) for x in (first, *("\n" + x[x.index(user) :] for x in later))]


def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    stop, conversations = tokenizer.eos_token_id, [tokenize(tokenizer, x) for x in CONVERSATIONS]

    print(f"Packaging {MODEL} ...", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        served = braze.load(package(model, Path(folder, "chat.braze")))

    states = [served.new_state() for _ in conversations]
    with ThreadPoolExecutor(len(states)) as threads:
        answers = list(
            threads.map(lambda s, turns: converse(s, turns, stop), states, conversations)
        )
    for questions, replies in zip(CONVERSATIONS, answers, strict=True):
        for question, reply in zip(questions, replies, strict=True):
            print(f"> {question}\n{tokenizer.decode(reply, skip_special_tokens=True)}\n")

    assert answers == [converse_in_eager(model, turns, stop) for turns in conversations]
    states[0].reset()
    assert converse(states[0], conversations[1], stop) == answers[1]
    print("The tokens are eager's, also after a reset.")


if __name__ == "__main__":
    main()
