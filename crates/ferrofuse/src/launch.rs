//! What a launcher tells each of its processes through the environment.

/// A process's rank in a job, as its launcher gives it. Reading this loads no library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(not(feature = "distributed"), allow(dead_code, reason = "the choice of a GPU needs only the local rank"))]
pub struct Launch {
    /// Its number among all processes.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
    /// Its number among those on its machine.
    pub local_rank: usize,
}

/// The variables of Open MPI, MPICH and Slurm. Slurm is last, since `mpirun` may run inside one of its jobs.
const VARIABLES: [[&str; 3]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

impl Launch {
    /// `None` unless `mpirun` or `srun` started this process.
    pub fn current() -> Option<Launch> {
        let number = |name: &str| std::env::var(name).ok()?.parse().ok();
        VARIABLES.into_iter().find_map(|[rank, size, local_rank]| {
            Some(Launch { rank: number(rank)?, size: number(size)?, local_rank: number(local_rank)? })
        })
    }
}
