"""The search pipeline that a user would otherwise put before the donor: BM25 on stemmed words, through bm25s."""

import bm25s
from Stemmer import Stemmer
from transformers import PreTrainedTokenizerBase

from ....recall_transcript import Span, Transcript

CHUNK_TOKENS = 128


class Pipeline:
    """Chunks are whole sentences or lines, and each starts halfway through the one before."""

    def __init__(self, transcript: Transcript) -> None:
        self.chunks: list[Span] = []
        sentences, last = transcript.sentences(0, len(transcript)), 0
        for first, sentence in enumerate(sentences):
            if self.chunks and sentence.start < (self.chunks[-1].start + self.chunks[-1].stop) / 2:
                continue
            last = max(last, first)
            while last + 1 < len(sentences) and sentences[last + 1].stop - sentence.start <= CHUNK_TOKENS:
                last += 1
            self.chunks.append(Span(sentence.start, sentences[last].stop))
        self._terms = _words
        self._build(transcript)

    def _build(self, transcript: Transcript) -> None:
        self._index = bm25s.BM25()
        self._index.index(self._terms([plain_text(transcript, chunk) for chunk in self.chunks]), show_progress=False)

    def search(self, question: str, count: int) -> list[Span]:
        """The best chunks that do not overlap, best first."""
        [ranked], _ = self._index.retrieve(
            self._terms([question]), k=min(4 * count, len(self.chunks)), show_progress=False
        )
        found: list[Span] = []
        for chunk in (self.chunks[index] for index in ranked):
            if all(chunk.stop <= other.start or other.stop <= chunk.start for other in found):
                found.append(chunk)
        return found[:count]


class TokenPipeline(Pipeline):
    """The plainer BM25 of a model with no text tools: tokens for words, and fixed chunks."""

    def __init__(self, transcript: Transcript, tokenizer: PreTrainedTokenizerBase) -> None:
        starts = range(0, len(transcript), CHUNK_TOKENS // 2)
        self.chunks = [Span(start, min(start + CHUNK_TOKENS, len(transcript))) for start in starts]
        self._terms = lambda texts: [[piece.strip().lower() for piece in _pieces(tokenizer, text)] for text in texts]
        self._build(transcript)


def _pieces(tokenizer: PreTrainedTokenizerBase, text: str) -> list[str]:
    return [text[start:stop] for start, stop in tokenizer(text, return_offsets_mapping=True).offset_mapping]


def plain_text(transcript: Transcript, span: Span) -> str:
    return "\n".join(transcript.string(*run).strip() for run in transcript.runs(*span))


def _words(texts: list[str]) -> list[list[str]]:
    return bm25s.tokenize(texts, stopwords="en", stemmer=Stemmer("english"), return_ids=False, show_progress=False)
