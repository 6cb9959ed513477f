"""`lookthem publish`."""

from pathlib import Path


def main(
    model: str,
    repo_id: str,
    /,
    card: Path | None = None,
    public: bool = False,
    overwrite: bool = False,
) -> None:
    """Upload a model and its card to the Hugging Face Hub. Log in first with `hf auth login`.

    Args:
        model: A model directory, a published model's name, or hf-hub:OWNER/NAME.
        repo_id: The repository to write, as OWNER/NAME.
        card: The model card. By default, the model's README.md if its metadata has
            `library_name: lookthem`, else a generated one.
        public: Let anyone see it. It is private otherwise.
        overwrite: Replace the model and card that the repository already has.
    """
    from lookthem.checkpoint.publishing import publish

    print(publish(model, repo_id, card=card, private=not public, overwrite=overwrite))
