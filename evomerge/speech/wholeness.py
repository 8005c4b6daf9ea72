"""Signs that an audio file holds less or more than a decoder gives. Decoders pass over these without an error."""

import mmap
import re

Content = bytes | mmap.mmap

CUT_SHORT = "is cut short or damaged"
OVERRUN = "holds more than its header states, as when a recording was interrupted"
JOINED = "is several files joined end to end, of which decoders read the first"

_SLACK_BYTES = 128
"""Some writers count the header in the audio's size, or leave out a last byte of padding."""

_UNSET_SIZES = (range(0x7EFFFF00, 0x7F000100), range(0x7FFF0000, 0x80000100), range(0xFFFF0000, 2**32))
"""What programs that write to a pipe put for a size."""

_OPENING = re.compile(rb"WAVE....|AIF[FC]....|fLaC....|OggS\0\x02|ftyp....|caff....|\.snd....|0&\xb2u....", re.DOTALL)
_OPENING_BYTES = 16
_HEADER_BYTES = 512
"""An Ogg file opens each of its tracks within so many."""

_LOGGED_SIZE = re.compile(r"^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_LOGGED_DATA = re.compile(r"^data : (\d+)", re.MULTILINE)
_LOGGED_RIFF = re.compile(r"^RIFF : (\d+) \(should be (\d+)\)", re.MULTILINE)
_SPHERE_COUNT = re.compile(rb"NIST_1A.{,1000}?sample_count -i (\d{1,18})", re.DOTALL)
_ASF_SIZE = re.compile(rb"0&\xb2u.{,4096}?\xa1\xdc\xab\x8c.{36}(.{8})", re.DOTALL)
_MP3_COUNT = re.compile(rb"\xff[\xe2-\xfb].{11,36}((Xing|Info)\0\0\0.(?!\0{4})|VBRI\0\x01)", re.DOTALL)
_TAG_BYTES = 2**22
_CHUNK_NAME = re.compile(rb"[\w ]{4}")


def unreported_fault(content: Content) -> str | None:
    """One of which neither decoder gives a sign: files joined as by `cat`, or a WMA file that is below its size."""
    opening = _OPENING.search(content[:_OPENING_BYTES])
    if opening and content.find(opening[0], _HEADER_BYTES) > 0:
        return JOINED
    size = _ASF_SIZE.match(content)
    return CUT_SHORT if size and _is_short(int.from_bytes(size[1], "little"), len(content)) else None


def states_mp3_length(content: Content) -> bool:
    return _MP3_COUNT.search(content, 0, _TAG_BYTES) is not None


def is_joined_mp3(content: Content) -> bool:
    return content[:3].startswith((b"ID3", b"\xff")) and len(_MP3_COUNT.findall(content)) > 1


def logged_fault(content: Content, log: str, frames: int) -> str | None:
    """Of a file in which libsndfile finds so many frames. Where it mends a header, it says so only in its log."""
    data = _LOGGED_DATA.search(log)
    # Many tags fill the log before it comes to the audio. The size of the whole is less sure, but serves then.
    sizes = _LOGGED_SIZE.findall(log) + ([] if data else _LOGGED_RIFF.findall(log))
    if any(_is_short(int(stated), int(found)) for stated, found in sizes):
        return CUT_SHORT
    # Messengers leave an Ogg file's last page unmarked, so only part of a page is a sign.
    if "Corrupted bitstream" in log or ("Junk after the last page" in log and content[-128:-125] != b"TAG"):
        return CUT_SHORT
    count = _SPHERE_COUNT.match(content)
    if count and int(count[1]) > frames + _SLACK_BYTES:
        return CUT_SHORT
    return OVERRUN if data and _overruns(content, int(data[1])) else None


def _is_short(stated: int, found: int) -> bool:
    return found + _SLACK_BYTES < stated < 2**62 and not any(stated in sizes for sizes in _UNSET_SIZES)


def _overruns(content: Content, size: int) -> bool:
    """Whether what follows a WAV file's stated audio is neither a chunk, a tag nor padding."""
    start = content.find(b"data" + size.to_bytes(4, "little")) if content[:4] == b"RIFF" else -1
    if start < 0:
        return False
    end = start + 8 + size
    rest = content[end : end + 2**20].strip(b"\0")
    is_chunk = _CHUNK_NAME.match(rest) and end + int.from_bytes(rest[4:8], "little") <= len(content)
    return len(rest) > _SLACK_BYTES and not (is_chunk or rest.startswith((b"ID3", b"TAG", b"LIST", b"id3 ")))
