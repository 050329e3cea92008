"""The page of --format html."""

import base64
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import assert_same_run, cli, write_table

from fedrun.cli import main

TEXT = "<script>alert(1)</script>&amp;"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.tags and text.strip():
            self.texts.setdefault(self.tags[-1][0], []).append(text)


def page_of(line, capsys):
    capsys.readouterr()
    assert cli(f"report {line} --format html") == 0
    return Page(capsys.readouterr().out)


@pytest.fixture
def without_pictures():
    """The page shows the picture of the partition."""


def test_the_page_has_every_part_needs_no_other_file_and_keeps_text_as_text(capsys):
    rng = np.random.default_rng(0)
    x = [*rng.normal(size=59).tolist(), ""]
    data = write_table("t.csv", x=x, label=[0, 0, 1] * 20, site=[TEXT, "b"] * 30)
    line = f"-m {data} data.client=site data.missing=fill algo=fedavg,local rounds=1 name=g"
    assert cli(line) == 0
    page = page_of("outputs/g", capsys)

    titles = ["Scores", "Curves", "Scores by client", "Partition", "Warnings", "Commands"]
    assert page.texts["h2"] == titles
    assert {TEXT, "worst client", "FedAvg", "Local"} <= set(page.texts["td"])
    assert any("missing cells are filled" in text for text in page.texts["li"])
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    addresses = [of[key] for _, of in page.tags for key in ("src", "href") if key in of]
    assert all(address.startswith(("data:image/", "#")) for address in addresses)
    pictures = [base64.b64decode(x.partition(",")[2]) for x in addresses if x.startswith("data")]
    *drawings, partition = pictures
    assert len(drawings) == 3 and partition.startswith(b"\x89PNG")
    for drawing in drawings:
        assert not any("script" in node.tag for node in ElementTree.fromstring(drawing).iter())
    assert str(Path.cwd()) not in str(page.texts)


@pytest.mark.slow
def test_its_commands_repeat_the_runs(capsys, undrawn):
    grid = "algo=fedavg,fedprox client.milestones=[1,2],[1,3] client.schedule=step rounds=2"
    assert cli(f"-m {grid} name=grid") == 0
    assert cli("-m seed=0,1 rounds=1 name=uneven") == 0
    assert cli("-m seed=2 client.lr=0.01,0.02 rounds=1 name=uneven") == 0
    assert main(["rounds=1", "label='a b'", "hydra.run.dir=elsewhere"]) == 0
    *commands, last = page_of("outputs elsewhere/ --last 2 --metric f1", capsys).texts["pre"]
    assert len(commands) == 1 + 4 + 1
    shutil.move("outputs", "before")
    for command in commands:
        assert main(shlex.split(command)[1:]) == 0
    originals = [path.parent for path in Path("before").rglob("run.json")]
    assert len(originals) == 8
    for folder in originals:
        assert_same_run(folder, Path("outputs", *folder.parts[1:]))
    assert_same_run("elsewhere", "outputs/elsewhere")
    folders = "outputs/grid outputs/uneven outputs/elsewhere"
    assert last == f"fedrun report {folders} --last 2 --metric f1 --format html > report.html"
