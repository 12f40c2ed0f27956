"""The search pipeline that a user would otherwise put before the donor: BM25 on stemmed words, through bm25s."""

import bm25s
from Stemmer import Stemmer

from ...transcript_norn import Span, Transcript

CHUNK_TOKENS = 128


class Pipeline:
    """Chunks are whole sentences or lines, and each starts halfway through the one before."""

    def __init__(self, transcript: Transcript) -> None:
        sentences, self.chunks = transcript.sentences(0, len(transcript)), []
        last = 0
        for first, sentence in enumerate(sentences):
            if self.chunks and sentence.start < (self.chunks[-1].start + self.chunks[-1].stop) / 2:
                continue
            last = max(last, first)
            while last + 1 < len(sentences) and sentences[last + 1].stop - sentence.start <= CHUNK_TOKENS:
                last += 1
            self.chunks.append(Span(sentence.start, sentences[last].stop))
        self._index = bm25s.BM25()
        self._index.index(_words([plain_text(transcript, chunk) for chunk in self.chunks]), show_progress=False)

    def search(self, question: str, count: int) -> list[Span]:
        """The best chunks that do not overlap, best first."""
        [ranked], _ = self._index.retrieve(_words([question]), k=min(4 * count, len(self.chunks)), show_progress=False)
        found: list[Span] = []
        for chunk in (self.chunks[index] for index in ranked):
            if all(chunk.stop <= other.start or other.stop <= chunk.start for other in found):
                found.append(chunk)
        return found[:count]


def plain_text(transcript: Transcript, span: Span) -> str:
    return "\n".join(transcript.string(*run).strip() for run in transcript.runs(*span))


def _words(texts: list[str]) -> list[list[str]]:
    return bm25s.tokenize(texts, stopwords="en", stemmer=Stemmer("english"), return_ids=False, show_progress=False)
