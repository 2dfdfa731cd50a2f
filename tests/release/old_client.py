"""Uses a service as a program of release e428752 does. It runs with only that release's packages."""

import json
import sys

from make import account_of, run_to, stopped

import meshwright_client


def main(job_file):
    # It finds the address and the token in the home folder.
    with meshwright_client.Client() as client:
        seen = {status.name: account_of(client.job(status.id)) for status in client.jobs() if status.ended}
        plan = client.plan(job_file)
        job = stopped(run_to(client.submit(job_file, {"name": "new", "priority": 1000}), 1))
        steps = job.status().step + 2
        job.resume({"training.steps": steps})
        state = job.wait(120).state
        is_whole = [row.step for row in job.metrics()] == list(range(1, steps + 1))
        account = account_of(job)
        job.delete(checkpoints=True)
        nodes = len(client.cluster().nodes)
    new = {
        "fits": plan.fits,
        "state": state,
        "is_whole": is_whole,
        "saved": account["checkpoints"][-1]["step"] == steps,
    }
    print(json.dumps({"from": meshwright_client.__file__, "accounts": seen, "new": new, "nodes": nodes}))


if __name__ == "__main__":
    main(sys.argv[1])
