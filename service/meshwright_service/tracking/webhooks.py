"""Posts each of a job's ends and restarts to its webhook, in order and at least once."""

import dataclasses
import html
import math
import urllib.parse
from typing import Any

from meshwright.launch.redaction import Redactor
from meshwright.spec.credentials import hide_credentials
from meshwright.spec.tracking import NotifySpec, host_of, outlet_in
from meshwright_service.scheduler import Reason
from meshwright_service.store import Job, State, Transition
from meshwright_service.tracking.courier import Courier
from meshwright_service.tracking.processes import SendError

_EVENTS = {
    State.SUCCEEDED: "succeeded",
    State.FAILED: "failed",
    State.STOPPED: "stopped",
    State.RESTARTING: "restarted",
}
_VERBS = {
    "succeeded": "has succeeded",
    "failed": "has failed",
    "stopped": "has stopped",
    "restarted": "is restarting",
}
_BUSY = (408, 425, 429)
_LONGEST_REASON = 1_000


class Webhook(Courier):
    async def _catch_up(self) -> bool:
        job_id = self._delivery.job
        while transition := self._deliveries.next_transition(job_id, self._delivery.cursor):
            if event := event_of(transition):
                await self._post(self._deliveries.job(job_id), event, transition)
                self._keep(cursor=transition.cursor)
            else:  # This is not worth a commit, since looking at it again does no harm.
                self._delivery = dataclasses.replace(self._delivery, cursor=transition.cursor)
        return self._deliveries.has_ended(job_id)

    def _let_go(self) -> None:
        """It holds a sender only while it posts."""

    async def _post(self, job: Job, event: str, transition: Transition) -> None:
        hook = outlet_in(job.requested, "notify")
        if not isinstance(hook, NotifySpec) or event not in hook.events:
            return
        url = self._deliveries.destination(job, "notify", hook).url
        host, parts = host_of(url), urllib.parse.urlsplit(url)
        self._redactor = Redactor({}, [parts.path, parts.query])
        sender = self._senders.hold("webhook", host, {})
        try:
            status = await sender.call(job.id, "post", url=url, message=message_of(job, event, transition))
        finally:
            sender.release()
        if status >= 500 or status in _BUSY:
            raise SendError(f"{host} has answered with status {status}")
        if status < 300:
            self._succeeded()
            return
        why = "a redirect, which is not followed" if status < 400 else "a refusal"
        self._tell(f"notify: {host} has answered with {why} ({status}), so the `{event}` message is dropped.")


def event_of(transition: Transition) -> str | None:
    """A refused resume is a failure, although it leaves the job in the state that it had."""
    change = transition.change
    return "failed" if change.reason_code == Reason.RESUME_REFUSED else _EVENTS.get(change.state)


def message_of(job: Job, event: str, transition: Transition) -> dict[str, Any]:
    """Chat services show `text`, and programs read the rest."""
    change, step = transition.change, transition.step
    name, reason = hide_credentials(job.name), hide_credentials(change.reason)[:_LONGEST_REASON]
    loss = transition.loss if transition.loss is not None and math.isfinite(transition.loss) else None
    text = f"Job {name} ({job.id}) of {job.owner} {_VERBS[event]}"
    if step:
        text += f" after step {step:,}" + (
            "" if loss is None or job.has_rewards else f", with loss {loss:.4g}"
        )
    return {
        "text": _inert(f"{text}. {reason}".rstrip()),
        "id": f"{job.id}-{transition.cursor}",
        "event": event,
        "time": transition.time,
        "job": {
            "id": job.id,
            "name": name,
            "owner": job.owner,
            "tags": job.tags,
            "sweep": job.run.sweep if job.run else None,
            "state": change.state.value,
            "reason": reason,
            "reason_code": change.reason_code,
            "attempt": transition.attempt,
            "step": step,
            "loss": loss,
        },
    }


def _inert(text: str) -> str:
    """Slack reads `<!channel>` as a call to everyone, and Mattermost `@channel`. Markup makes links."""
    return html.escape(text, quote=False).replace("@", "@\N{ZERO WIDTH SPACE}").replace("](", "] (")
