import pytest
from quantd import Client
from quantd.transformers import quantize
from support.architectures import Subject, small_model


@pytest.fixture
def client(quantd):
    with Client(quantd.url) as client:
        yield client


@pytest.fixture
def output(tmp_path):
    """A folder that does not exist yet, alone in its parent."""
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs" / "quantized"


@pytest.fixture
def saved(tmp_path):
    """Saves a small model of an architecture, or a model that is given."""

    def save(model, task="CausalLM", **settings):
        model = small_model(task, model, **settings) if isinstance(model, str) else model.eval()
        model.save_pretrained(tmp_path / "float")
        return Subject(tmp_path / "float", model, generates=False)

    return save


@pytest.fixture
def llama(saved):
    return saved("llama")


@pytest.fixture
def quantized(client, output):
    """Quantizes a subject into `output`, makes sure that the result works, and returns the report."""

    def call(subject, scheme="W8A16", **options):
        report = quantize(subject.folder, output, scheme, client=client, progress=False, **options)
        assert subject.fault(output, scheme) is None
        return report

    return call


@pytest.fixture
def refused(client, output):
    """Expects a ValueError of one line that matches `cause`, and that nothing is left behind."""

    def call(cause, folder, scheme="W8A16", **options):
        sessions = {session.id for session in client.sessions()}
        with pytest.raises(ValueError, match=cause) as caught:
            quantize(folder, output, scheme, **{"client": client, "progress": False, **options})
        assert "\n" not in str(caught.value)
        assert not any(output.parent.iterdir())
        assert {session.id for session in client.sessions()} == sessions

    return call
