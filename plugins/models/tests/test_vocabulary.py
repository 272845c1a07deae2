"""Special tokens, chat templates and stop tokens, from folders and from GGUF files."""

import time

import huggingface_hub
import pytest
import transformers
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from loomgrad import Context
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.language import Vocabulary
from loomgrad_models.language.gguf_vocabulary import vocabulary_of

WORDS = ["[unk]", "[bos]", "[eos]", "[pad]", "[img]", "a", "b"]
NAMES = {"bos_token": "[bos]", "eos_token": {"content": "[eos]", "__type": "AddedToken"}}
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def vocabulary(tmp_path, update_json):
    def make(frame="$A", **settings):
        tokenizer = Tokenizer(models.WordLevel({x: at for at, x in enumerate(WORDS)}, "[unk]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        marks = [("[bos]", 1), ("[eos]", 2)]
        tokenizer.post_processor = processors.TemplateProcessing(frame, special_tokens=marks)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        update_json(tmp_path / "tokenizer_config.json", **NAMES | settings)
        return Vocabulary.from_folder(Folder(tmp_path))

    return make


@pytest.mark.parametrize(
    ("frame", "settings", "expected"),
    [
        ("[bos] $A", {}, [1, 5]),
        ("$A", {"add_bos_token": True}, [1, 5]),
        ("[bos] $A", {"add_bos_token": True, "add_eos_token": True}, [1, 5, 2]),
        ("[bos] $A [eos]", {"add_bos_token": False}, [5, 2]),
        ("[bos] $A [eos]", {"add_eos_token": False}, [1, 5]),
    ],
)
def test_the_tokens_around_a_prompt(vocabulary, frame, settings, expected):
    assert vocabulary(frame, **settings).encode("a") == expected


def test_added_tokens_keep_their_numbers(vocabulary):
    assert vocabulary(added_tokens_decoder={7: {"content": "<x>"}}).encode("a<x>") == [5, 7]
    with pytest.raises(ModelError, match="'<x>' both 9 and 7"):
        vocabulary(added_tokens_decoder={9: {"content": "<x>"}})


@pytest.mark.parametrize(
    "template",
    [
        "{{ pad_token }}{{ image_token }}{{ unk_token }}{{ bos_token }}{{ mask_token }}",
        "{{ 'a' if documents is none and tools is none else 'b' }}",
        "{% for m in messages %}{% generation %} {{ m.content }}{% endgeneration %}{% endfor %}",
        "{% set x = 'a' %}{% generation %}{% set x = 'b' %}{% endgeneration %}{{ x }}",
        "{{ ('é' | tojson(ensure_ascii=True) | length) * 'a ' }}",
    ],
)
def test_chat_templates_render_as_in_transformers(vocabulary, tmp_path, update_json, template):
    update_json(tmp_path / "special_tokens_map.json", unk_token="[unk]")
    found = vocabulary(chat_template=template, pad_token="[pad]", image_token="[img]")
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert found.encode_chat(CHAT) == expected


def test_the_stop_tokens_come_from_the_first_file_that_has_any(vocabulary, tmp_path, update_json):
    update_json(tmp_path / "generation_config.json", temperature=0.5)
    assert vocabulary().stop == {2}
    update_json(tmp_path / "config.json", eos_token_id=[3, 4])
    assert vocabulary().stop == {3, 4}
    update_json(tmp_path / "generation_config.json", eos_token_id=0)
    assert vocabulary().stop == {0}


def test_a_network_fault_is_not_an_absent_file(monkeypatch, tmp_path):
    def fail(*_, **__):
        raise LocalEntryNotFoundError("no connection") from ConnectionError()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(ModelError, match=r"b\.json could not be fetched.*connection"):
        Folder("some/model").find("b.json")
    cache = tmp_path / "models--some--model"  # as the hub's client notes that a file is absent
    for name, text in {"refs/main": "1" * 40, f".no_exist/{'1' * 40}/b.json": ""}.items():
        (cache / name).parent.mkdir(parents=True)
        (cache / name).write_text(text)
    assert Folder("some/model").find("b.json") is None


def test_the_hub_is_asked_once_a_day(monkeypatch, tmp_path):
    asked, revision = [], "a"

    def download(_, name, subfolder):
        asked.append(name)
        if name == "absent":
            raise EntryNotFoundError(name)
        (path := tmp_path / "snapshots" / revision / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return str(path)

    def start(*more, **settings):
        asked.clear()
        with Context(CACHE_DIR=tmp_path / "cache", **{"CACHELEVEL": 1, **settings}):
            folder = Folder("some/model")
            found = [folder.find(name) for name in ("absent", "one", "one", *more)]
        return found[0], found[1].parent.name, len(asked)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    assert [start(), start()] == [(None, "a", 2), (None, "a", 0)]
    revision = "b"
    assert start(CACHELEVEL=0) == (None, "b", 2)
    assert [start("two"), start()] == [(None, "a", 1), (None, "b", 2)]  # it saw a new revision
    (tmp_path / "snapshots/b/one").unlink()
    assert [start(), start()] == [(None, "b", 2), (None, "b", 0)]
    (record,) = (tmp_path / "cache").glob("*/*")
    record.write_bytes(record.read_bytes()[:-3])
    assert start() == (None, "b", 2)
    tomorrow = time.time() + 25 * 60 * 60
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert start() == (None, "b", 2)


def from_gguf(template=None, **stored):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stored.items()}
    return vocabulary_of("", metadata | {"tokenizer.chat_template": template})


@pytest.mark.parametrize(
    ("pre", "pieces", "first"),
    [
        ("llama-v3", "It|'s|ĠaBC|Ġ|123|4|!Ċ|/", [0]),
        ("falcon3", "It|'s|ĠaBC|Ġ|123|4|!Ċ|/", [0]),
        ("deepseek-r1-qwen", "It|'s|ĠaBC|Ġ|1|2|3|4|!Ċ|/", []),
        ("tekken", "It|'s|Ġa|BC|Ġ|1|2|3|4|!Ċ/", [0]),
    ],
)
def test_gguf_pre_tokenizers(pre, pieces, first):
    found = from_gguf(model="gpt2", pre=pre, tokens=["<s>", "a"], bos_token_id=0)
    cut = found.tokenizer.pre_tokenizer.pre_tokenize_str("It's aBC 1234!\n/")
    assert ("|".join(piece for piece, _ in cut), found.encode("a")) == (pieces, [*first, 1])


def test_gguf_special_tokens():
    tokens = ["<unk>", "<s>", "</s>", "<|eom_id|>", "<over>", "<pad>", "<|end|>", "▁", "a", "▁a"]
    found = from_gguf(
        "{{ pad_token }}{{ unk_token }}{{ sep_token }}",
        model="llama",
        tokens=tokens,
        token_type=[2, 3, 3, 3, 3, 3, 3, 1, 1, 1],
        bos_token_id=1,
        eos_token_id=2,
        eom_token_id=4,
        padding_token_id=5,
        unknown_token_id=0,
        seperator_token_id=2**32 - 1,
        add_eos_token=True,
    )
    assert found.stop == {2, 3, 4, 6}
    assert found.encode_chat(CHAT) == [5, 0]
    assert found.encode("aé") == [1, 9, 0, 2]
