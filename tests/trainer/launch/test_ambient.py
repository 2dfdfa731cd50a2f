import pytest

from meshwright.launch.slurm_and_mpi import ambient_group


def slurm(tasks, nodes, local_rank):
    values = {"NTASKS": tasks, "STEP_NUM_NODES": nodes, "LOCALID": local_rank, "STEP_NODELIST": "node[1-2]"}
    return ambient_group({f"SLURM_{name}": str(value) for name, value in values.items()})


@pytest.mark.parametrize(
    ("tasks", "local_rank", "visible", "wanted", "expected"),
    [
        (2, 0, 4, None, [0, 1, 2, 3]),
        (8, 2, 4, None, [2]),
        (4, 1, 4, 2, [2, 3]),
        (8, 3, 1, None, [0]),
    ],
)
def test_the_tasks_on_a_node_share_out_its_gpus(tasks, local_rank, visible, wanted, expected):
    assert slurm(tasks, 2, local_rank).own_gpus(visible, wanted) == expected


def test_a_lone_task_and_a_batch_script_are_no_group():
    assert slurm(1, 1, 0) is None
    assert ambient_group({"SLURM_NTASKS": "4", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "1"}) is None


def test_mpirun_inside_a_slurm_job_decides_the_group():
    mpi = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    group = ambient_group({**mpi, "SLURM_NTASKS": "2", "SLURM_LOCALID": "0", "SLURM_STEP_NODELIST": "node"})
    assert (group.launcher, group.size, group.own_gpus(4, None)) == ("ompi", 4, [2, 3])
