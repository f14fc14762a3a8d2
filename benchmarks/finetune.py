"""`examples/finetune.py` at the sizes of Granite 3.1 1B, with random weights.

    python -m benchmarks.finetune [--recipe mxfp4] [--steps 200] [--batch 8] [--length 256]

It takes the example's options for training, needs the `examples` extra, and downloads and saves
nothing. The tokens are the bytes of the text. The progress bar shows the steps per second.
"""

import sys
from pathlib import Path

from benchmarks.generate import random_model

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import finetune
import generate


def main(argv: list[str] | None = None) -> None:
    arguments = finetune.parse_arguments(argv)
    text = finetune.read_text(arguments.text, arguments.encoding)
    model = generate.with_tokens(random_model(arguments.recipe), arguments.recipe, fp8_tokens=False)
    finetune.tune(model, list(text.encode()), arguments)


if __name__ == "__main__":
    main()
