"""Text reads the same in each encoding that users' programs save."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from grpo_debug.textfiles import open_text

QUICK = settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
ANY = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1)


def read(folder, content):
    (folder / "file").write_bytes(content)
    with open_text(folder / "file") as file:
        return file.read()


@QUICK
@given(ANY, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_however_odd_it_looks(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text


@QUICK
@given(st.text("prompt,;1\n"), st.text("éüñß€½", min_size=1))
def test_what_excel_saves(tmp_path, plain, accented):
    text = f"{plain}{' '.join(accented)}\n"
    assert read(tmp_path, text.encode("cp1252")) == text
