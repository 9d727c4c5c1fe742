"""Search this project's docs while they are still being indexed.

    python examples/semantic_search.py ["your question" ...]

One model serves both jobs. Indexing keeps every core busy, and queries do not wait for it.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np
import trio
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.progress import Progress
from tokenizers import Tokenizer, Truncation

import asyncedge
from asyncedge import Batching, Priority

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
QUESTIONS = [
    "how do I stop a model that is already running?",
    "can bulk work delay an urgent request?",
    "how do I avoid copying large tensors?",
]

console = Console(markup=False, highlight=False)


def read_passages(root):
    paths = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    return [
        (path.name, " ".join(paragraph.split()))
        for path in paths
        for paragraph in re.split(r"\n\n|\n- ", path.read_text("utf-8"))
        if len(paragraph) > 80 and not paragraph.startswith(("|", "`", " "))
    ]


class Index:
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer
        self.vectors = {}
        self.underway = trio.Event()

    async def embed(self, text):
        ids = np.array([self.tokenizer.encode(text).ids])
        inputs = dict(zip(INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))
        vector = (await self.model.run(inputs)).array[0].mean(axis=0)
        return vector / np.linalg.norm(vector)

    async def add_all(self, passages):
        async def add(passage):
            self.vectors[passage] = await self.embed(passage[1])
            progress.advance(bar)
            if len(self.vectors) > len(passages) // 4:
                self.underway.set()

        with Progress(console=console) as progress, asyncedge.scheduling(Priority.BACKGROUND):
            bar = progress.add_task("indexing", total=len(passages))
            async with trio.open_nursery() as nursery:
                for passage in passages:
                    nursery.start_soon(add, passage)

    async def search(self, question):
        start = time.perf_counter()
        with asyncedge.scheduling(Priority.URGENT):
            query = await self.embed(question)
        took = 1000 * (time.perf_counter() - start)
        console.print(f"{question} ({took:.1f} ms, {len(self.vectors)} passages)", style="bold")
        scores = {passage: query @ vector for passage, vector in self.vectors.items()}
        for name, text in sorted(scores, key=scores.get, reverse=True)[:2]:
            line = f"  {scores[name, text]:.2f} {name}: {text}"
            console.print(line, no_wrap=True, overflow="ellipsis")


async def change_of_mind(index, superseded, question):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(index.search, superseded)
        await trio.sleep(0.002)
        start = time.perf_counter()
        nursery.cancel_scope.cancel()
    console.print(f"Cancelled a superseded query in {1000 * (time.perf_counter() - start):.2f} ms.")
    await index.search(question)


async def main(model_path, tokenizer, questions):
    passages = read_passages(Path(__file__).parent.parent)
    async with asyncedge.open_engine() as engine:
        model = await engine.load(model_path, batching=Batching(16, pad=dict.fromkeys(INPUTS, 0)))
        index = Index(model, tokenizer)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(index.add_all, passages)
            await index.underway.wait()
            await change_of_mind(index, "a long text, pasted by mistake " * 40, questions[0])
            for question in questions[1:]:
                await trio.sleep(0.05)
                await index.search(question)
        console.print("\nWith everything indexed:")
        for question in questions:
            await index.search(question)
        counts = model.statistics()
        console.print(
            f"\n{counts.completed} results, {counts.runs} runs, {counts.cancelled} cancelled"
        )


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = None, Truncation(256)
    model_path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    trio.run(main, model_path, tokenizer.compile(), sys.argv[1:] or QUESTIONS)
