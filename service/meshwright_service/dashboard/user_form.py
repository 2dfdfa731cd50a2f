"""From the fields of a user's form to what changes of them."""

from meshwright_service.dashboard.forms import number_in
from meshwright_service.jobs import Changes


def changes_in(fields: dict[str, str]) -> Changes:
    """Only what the admin has edited, so that a page which was left open undoes no one else's change.

    Beside each field, the form sends what that held when the page was opened, such as `was.quota`.
    """
    edited = {
        name: fields.get(name, "")
        for name in ("role", "quota", "max_priority")
        if fields.get(name) != fields.get(f"was.{name}")
    }
    filled = {name: text for name, text in edited.items() if text}
    secrets, before = (_names(fields.get(name, "")) for name in ("secrets", "was.secrets"))
    return Changes(
        role=filled.get("role"),
        quota=number_in(filled, "quota"),
        lifts_quota=edited.get("quota") == "",
        max_priority=number_in(filled, "max_priority"),
        grant=[name for name in secrets if name not in before],
        withdraw=[name for name in before if name not in secrets],
    )


def _names(text: str) -> dict[str, None]:
    return dict.fromkeys(text.replace(",", " ").split())
