"""Tests label files in the encodings that editors save, and the labels of ensembles."""

import pytest
from harness import UNBATCHED, despina, floats, identity, write_model
from pythons import write_ensemble

LABELLED = UNBATCHED + 'output { name: "Y" data_type: TYPE_FP32 dims: -1 label_filename: "labels" }'


def classes(server, model):
    wanted = [server.grpc.module.InferRequestedOutput("Y", class_count=3)]
    result = server.grpc.infer(model, {"X": floats(3, 2, 1)}, outputs=wanted)
    return [label.split(b":", 2)[2:] for label in result.as_numpy("Y")]


def test_a_label_is_its_line_however_the_file_was_saved(start, repository):
    saved = {
        "lf": "Café\n\nThé\n".encode(),
        "crlf": "Café\r\n\r\nThé".encode("utf-8-sig"),
        "cr": "Café\r\rThé\r".encode(),
        "utf16": "Café\r\n\r\nThé\r\n".encode("utf-16"),
        "cp1252": "Café\r\n\r\nThé\r\n".encode("cp1252"),
    }
    for name, content in saved.items():
        (write_model(repository, name, identity(), LABELLED) / "labels").write_bytes(content)
    server = start()
    for name in saved:
        encoding = "cp1252" if name == "cp1252" else "utf-8"
        assert classes(server, name) == [["Café".encode(encoding)], [], ["Thé".encode(encoding)]]
    assert server.log().count("is not UTF-8") == 1


def test_utf_16_with_no_mark_is_refused(repository):
    folder = write_model(repository, "m", identity(), LABELLED)
    (folder / "labels").write_bytes("cat\ndog\n".encode("utf-16-le"))
    result = despina("check", repository)
    assert (result.returncode, "save it as UTF-8" in result.stdout) == (1, True)


@pytest.mark.parametrize("has_its_own", [False, True])
def test_an_ensemble_has_the_labels_of_the_step_that_makes_its_output(
    start, repository, has_its_own
):
    (write_model(repository, "net", identity(), LABELLED) / "labels").write_text("a\nb\nc\n")
    write_ensemble(repository, "inner", ["net X > Y=T"], outputs="T")
    config, outputs = (LABELLED, "") if has_its_own else ("", "Y")
    folder = write_ensemble(repository, "outer", ["inner X > T=Y"], config, outputs=outputs)
    (folder / "labels").write_text("x\ny\nz\n")
    assert classes(start(), "outer") == [
        [bytes([letter])] for letter in (b"xyz" if has_its_own else b"abc")
    ]
