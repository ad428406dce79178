"""File and directory name patterns: file format, split name, shard number, and image or label content."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from digitlab.errors import DigitlabError

TABLE = re.compile(r"(?i)\.(csv|tsv|txt|data|tra|tes|train|test|parquet)(\.gz)?$")
IDX = re.compile(r"(?i)[-._]?(idx\d)?[-._]?ubyte(\.gz)?$|[-._]idx\d?(\.gz)?$")
JSON = re.compile(r"(?i)\.(jsonl?|ndjson)(\.gz)?$")
CIFAR_BATCH = re.compile(r"(?i)_batch(_\d+)?\.bin$")
NUMPY = re.compile(r"(?i)\.np[yz]$")
ARCHIVE = re.compile(r"(?i)\.(zip|tar(\.(gz|bz2|xz))?|tgz)$")
SAMPLE_SUBMISSION = re.compile(r"(?i)sample.?submission.*\.csv$")
PREDICTION_FILE = re.compile(r"(?i)submission|predict")  # model output, never ground truth
SPLITS = {"train": r"train.*|tra", "test": r"test.*|tes|t10k", "valid": r"val|valid.*"}
UNNAMED_SPLIT = "data"
_IMAGE_WORDS = {"x", "image", "images", "img", "imgs"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_GROUP_WORDS = re.compile(r"(group|writer|author|patient|subject|photographer)s?")
_LIST_WORDS = re.compile(r"list|images?|imgs?|files?|set|split|ids?|data|\d+|csv|tsv|txt|jsonl?|parquet|gz")
_METADATA_WORDS = re.compile(r"b?box(es)?|landmarks?|keypoints?|attr|attributes|captions?|sizes|hashes|checksums?")
_DIGITS = re.compile(r"\d+")
_UNSUPPORTED_FORMATS = {
    r"mat": "a MATLAB file; load it with scipy.io.loadmat, and save its arrays with numpy.savez",
    r"h5|hdf5?": "an HDF5 file; load it with h5py, and save its arrays with numpy.savez",
    r"pkl|pickle|p|pt|pth|joblib": "a pickle, which could run code; save its arrays with numpy.savez",
    r"xlsx?|xlsm|ods": "a workbook; save it as 'CSV UTF-8'",
    r"jsonl?|ndjson": "JSON that lists no image files; save its pixels as a CSV table or with numpy.savez",
    r"bin": "raw binary data; load it with numpy.fromfile, and save its arrays with numpy.savez",
    r"xml": "XML; save its file names and labels as a CSV table",
    r"arff": "an ARFF table; save it as CSV",
    r"tfrecords?|tfrec": "a TFRecord file; save its images as image files or arrays",
    r"feather|arrow": "an Arrow file; save it as Parquet",
    r"7z|rar|bz2|xz|zst": "an unsupported archive format; extract it first",
}
UNSUPPORTED_IMAGE = re.compile(r"(?i)\.(heic|heif|jxl|svg|dcm|dng|cr[23]|nef|arw)$")


def tokenize_name(name: str) -> list[str]:
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:mnist)", " ", IDX.sub("", name)).lower()
    return re.findall(r"[^\W_]+", spaced_name)


@functools.lru_cache(1024)  # called for each row of a split column
def infer_split_name(name: str) -> str:
    """Maps `mnist_train.csv` to `train`, `t10k-images` to `test`, and `Dig-MNIST.csv` to `dig`."""
    for split, pattern in SPLITS.items():
        if any(re.fullmatch(pattern, word) for word in tokenize_name(name)):
            return split
    words = tokenize_name(NUMPY.sub("", TABLE.sub("", JSON.sub("", name))))
    return "_".join(word for word in words if word not in _IMAGE_WORDS | _LABEL_WORDS)[:60] or UNNAMED_SPLIT


def infer_directory_split(directory: Sequence[str]) -> str | None:
    """Returns the standard split that the innermost of the path components names."""
    return next(map(infer_split_name, filter(mentions_split, reversed(directory))), None)


def mentions_split(name: str) -> bool:
    return infer_split_name(name) in SPLITS


def mentions_images(name: str) -> bool:
    return not _IMAGE_WORDS.isdisjoint(tokenize_name(name))


def mentions_labels(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(tokenize_name(name)) or "idx1" in name


def mentions_groups(name: str) -> bool:
    return any(map(_GROUP_WORDS.fullmatch, tokenize_name(name)))


def describes_metadata(name: str) -> bool:
    return any(map(_METADATA_WORDS.fullmatch, tokenize_name(name))) and not mentions_labels(name)


def declares_labels(name: str) -> bool:
    """Whether a table is named for labels, or after a split alone, as `train.csv` is."""
    words = tokenize_name(Path(name).stem)
    return mentions_labels(name) or (len(words) == 1 and mentions_split(words[0]))


def is_annotation_name(name: str) -> bool:
    """Whether a table is named for labels or annotations, or lists a split, as `train_list.txt` does."""
    words = {word for word in tokenize_name(name) if not _LIST_WORDS.fullmatch(word)}
    is_split_list = len(words) == 1 and mentions_split(*words)
    return is_split_list or mentions_labels(name) or not words.isdisjoint(("annotation", "annotations"))


def get_natural_sort_key(name: str) -> str:
    """Sorts 2 before 10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def get_shard_stem(name: str, sibling_names: Sequence[str]) -> str:
    """Returns `name` without its shard number if `sibling_names` are numbered consecutively, else `name`."""
    if shard_match := re.fullmatch(r"(.*?)\d+-of-(\d+)[^.]*(.*)", name):
        shard_count = sum(
            bool(re.match(rf"{re.escape(shard_match[1])}\d+-of-{shard_match[2]}", sibling)) for sibling in sibling_names
        )
        if shard_count != int(shard_match[2]):
            raise DigitlabError(f"{name}: is one of {int(shard_match[2])} shards, but {shard_count} were found")
        return shard_match[1] + shard_match[3]
    for number in re.finditer(r"\d+", name):
        prefix, suffix = name[: number.start()], name[number.end() :]
        pattern = rf"{re.escape(prefix)}(\d+){re.escape(suffix)}"
        numbers = sorted(int(match[1]) for sibling in sibling_names if (match := re.fullmatch(pattern, sibling)))
        if len(numbers) > 1 and numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1:
            return prefix + suffix
    return name


def validate_supported_format(path: Path) -> None:
    """Raises an error that names the format and its conversion, if `path` has a known unsupported format."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix[1:]
    if path.name.startswith("data_batch_") and not suffix:
        suffix = "pkl"
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.fullmatch(pattern, suffix) and not CIFAR_BATCH.search(path.name):
            raise DigitlabError(f"{path.name}: is {description}")
    if UNSUPPORTED_IMAGE.search(path.name):
        raise DigitlabError(f"{path}: is a {suffix.upper()} image, which Pillow does not read; save it as PNG or JPEG")
