"""Records GPT-2's greedy tokens in transformers, and all-MiniLM-L6-v2's vectors in sentence-transformers.

It downloads both models.
"""

from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from make_fixtures import FIXTURES, PROMPTS, greedy, write_json

OUT = FIXTURES / "trained"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STARTS = ["The lighthouse keeper opened the door and", "def reverse(text):\n", "In 1969, the café in Zürich"]
# The last is longer than the 256 tokens at which the model cuts a text.
TEXTS = [PROMPTS[0], PROMPTS[4], "a", "東京 is BIG.\tIsn't it?", "one two three " * 100]


def main() -> None:
    OUT.mkdir(exist_ok=True)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    replies = [{"prompt": start, "reply": greedy(model, tokenizer.encode(start), 40)} for start in STARTS]
    write_json(OUT / "gpt2.json", replies)
    vectors = SentenceTransformer(MINILM, device="cpu").encode(TEXTS).tolist()
    rounded = [[round(value, 7) for value in vector] for vector in vectors]
    write_json(OUT / "minilm.json", list(zip(TEXTS, rounded, strict=True)))


if __name__ == "__main__":
    main()
