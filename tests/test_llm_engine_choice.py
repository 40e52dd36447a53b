"""What a build without llama.cpp says to a model that needs it."""

from ggufs import write_model
from harness import despina

BUILD = "cargo build --release --features llama-cpp"


def test_a_refusal_names_the_build_that_would_work(start, repository):
    settings = {"foreign": "{}", "asked": '{"engine": "llama-cpp"}', "wrong": '{"engine": "vllm"}'}
    for name, text in settings.items():
        file = write_model(repository / name / "1/m.gguf", "full")
        file.with_name("model.json").write_text(text)
    write_model(repository / "empty/1/m.gguf", "full").write_bytes(b"")
    server = start("--exit-on-error=false")
    reasons = {e["name"]: e["reason"] for e in server.http.get_model_repository_index()}
    assert "architecture 'gemma' is not supported" in reasons["foreign"]
    assert "engine 'llama-cpp' is not in this build" in reasons["asked"]
    assert "auto, native or llama-cpp" in reasons["wrong"]
    assert {name for name, reason in reasons.items() if BUILD in reason} == {"foreign", "asked"}
    assert "auto, native or llama-cpp" in despina("serve", "--engine=vllm").stderr
