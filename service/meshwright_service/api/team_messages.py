"""Between protocol buffers and the service's values for users, usage and sweeps."""

import json

from meshwright_protos.v1 import jobs_pb2 as pb
from meshwright_service.api.messages import job_message, state_value, timestamp
from meshwright_service.jobs import Account, Changes, Ranking, Share, Usage
from meshwright_service.store import Action


def changes_of(settings: pb.UserSettings, renews_token: bool = False, revokes_token: bool = False) -> Changes:
    return Changes(
        role=settings.role or None,
        quota=settings.quota if settings.HasField("quota") else None,
        lifts_quota=settings.no_quota,
        max_priority=settings.max_priority if settings.HasField("max_priority") else None,
        grant=tuple(settings.grant),
        withdraw=tuple(settings.withdraw),
        renews_token=renews_token,
        revokes_token=revokes_token,
    )


def user_message(account: Account) -> pb.User:
    user = account.user
    return pb.User(
        name=user.name,
        role=user.role.value,
        quota=user.quota,
        max_priority=user.max_priority,
        secrets=user.secrets,
        has_token=account.has_token,
        chips=account.chips,
        token=account.token,
        notes=account.notes,
    )


def action_message(action: Action) -> pb.Action:
    return pb.Action(
        time=timestamp(action.time),
        user=action.user,
        act=action.act,
        subject=action.subject,
        detail=action.detail,
    )


def usage_message(usage: Usage) -> pb.Usage:
    def share_message(share: Share) -> pb.Share:
        return pb.Share(**vars(share))

    users, tags = map(share_message, usage.users), map(share_message, usage.tags)
    return pb.Usage(since=timestamp(usage.since), users=users, tags=tags)


def sweep_message(ranking: Ranking, most_runs: int | None = None) -> pb.Sweep:
    sweep = ranking.sweep
    runs = (
        pb.Run(
            job=job_message(job, with_spec=False),
            index=job.run.index,
            values_json=json.dumps(job.run.values),
            score=ranking.score_of(job),
        )
        for job in ranking.runs[:most_runs]
        if job.run
    )
    return pb.Sweep(
        id=sweep.id,
        name=sweep.name,
        owner=sweep.owner,
        state=state_value(ranking.state),
        ended=ranking.state.ended,
        create_time=timestamp(sweep.created_at),
        keys=sweep.keys,
        halving=sweep.rungs > 0,
        metric=ranking.metric,
        size=len(ranking.runs),
        ended_runs=sum(job.state.ended for job in ranking.runs),
        runs=runs,
    )
