"""Checks that the Whisper example gives transformers' tokens for speech from espeak-ng."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from scipy.io import wavfile
from scipy.signal import resample
from transformers import WhisperForConditionalGeneration, WhisperProcessor

RATE = 16_000
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Please open the window before the train leaves at seven. Tomorrow we will walk to the old bridge.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", help="the example's binary")
    parser.add_argument("folder", help="a copy of openai/whisper-tiny")
    arguments = parser.parse_args()
    example, folder = arguments.example, arguments.folder
    model, processor = WhisperForConditionalGeneration.from_pretrained(folder), WhisperProcessor.from_pretrained(folder)
    for sentence in SENTENCES:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch) / "speech.wav"
            subprocess.run(["espeak-ng", "-s", "140", "-w", path, sentence], check=True)
            ours = subprocess.run([example, folder, path], check=True, capture_output=True, text=True)
            rate, samples = wavfile.read(path)
        audio = resample(samples / 32_768, -(-len(samples) * RATE // rate))
        features = processor(audio, sampling_rate=RATE, return_tensors="pt").input_features
        expected = model.generate(features, language="en", task="transcribe")[0].tolist()
        tokens = json.loads(ours.stderr.splitlines()[-1])
        if tokens != expected:
            sys.exit(f"the example gave {tokens}, and transformers {expected}")
        print(f"the same {len(tokens)} tokens: {ours.stdout.strip()}")


if __name__ == "__main__":
    main()
