"""The text of a PDF, page by page."""

import io
from collections.abc import Iterator
from contextlib import closing

from mlxgpt.archives import require_modest_expansion
from mlxgpt.data.omissions import Omissions
from mlxgpt.data.source import Source
from mlxgpt.decoding import unify_line_ends
from mlxgpt.errors import InputError

_LINE_END_HYPHENS = dict.fromkeys([0x02, 0xFFFE])  # How PDFium marks a word that it rejoined.


def read_pdf_text(source: Source, omissions: Omissions) -> Iterator[str]:
    import pypdfium2

    with source.open() as stream:
        # PDFium jumps about, which a compressed member of an archive does very slowly.
        data = stream if isinstance(stream, io.BufferedReader) else stream.read(source.size)
        blank, expanded = [], 0
        try:
            with closing(pypdfium2.PdfDocument(data)) as document:
                pages = len(document)
                for number, page in enumerate(document, 1):
                    with closing(page):
                        text = page.get_textpage().get_text_bounded()
                    expanded += len(text)  # Any number of pages can share one packed stream.
                    require_modest_expansion(source, expanded)
                    if text.strip():
                        yield unify_line_ends(text.translate(_LINE_END_HYPHENS)).rstrip() + "\n"
                    else:
                        blank.append(number)
        except pypdfium2.PdfiumError as error:
            locked = "password" in str(error).lower()
            cause = "protected by a password" if locked else "damaged, cut off or not a PDF"
            raise InputError(f"{source.name}: {cause}") from None

    if len(blank) == pages and source.named_by_user:
        raise InputError(
            f"{source.name}: its pages hold no text, as in a scan; run it through OCR first"
        )
    for number in blank:
        omissions.add("PDF pages with no text (scans need OCR)", f"{source.name}, page {number}")
