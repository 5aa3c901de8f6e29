//! Collectives against NumPy (`scripts/make_collective_fixtures.py`), and how a job ends.
//!
//! A test that needs ranks runs itself again under Open MPI's `mpirun`.

use std::collections::BTreeMap;
use std::process::{Command, Output};

use ferrofuse::distributed::{
    self, Group, Launch, Placement, Stages, all_gather, all_max, all_min, all_sum, broadcast, sum_scatter,
};
use ferrofuse::{Array, DType, Device, compile, complex, concatenate, eval, grad, io, jvp, s, stack, vmap};
use ferrofuse_ir::Kind;

use crate::support::{assert_close, floats};

type Collective = fn(&Array, &Group) -> Array;

const COLLECTIVES: [(&str, Collective); 7] = [
    ("all_sum", all_sum),
    ("all_max", all_max),
    ("all_min", all_min),
    ("all_gather", all_gather),
    ("sum_scatter", sum_scatter),
    ("broadcast", |x, group| broadcast(x, group.size() - 1, group)),
    ("send_and_recv", send_and_recv),
];

/// The rank's own array, and then that of the rank before it.
fn send_and_recv(x: &Array, group: &Group) -> Array {
    let rank = group.rank();
    let sent = if rank + 1 < group.size() { distributed::send(x, rank + 1, group) } else { x.clone() };
    let received = if rank > 0 { distributed::recv_like(x, rank - 1, group) } else { x.clone() };
    concatenate(&[sent, received], 0)
}

/// In a rank, the world. Otherwise it runs the calling test in this many ranks, and gives what they print.
fn launch(ranks: usize, variables: &[(&str, &str)]) -> Result<Group, Output> {
    if Launch::current().is_some() {
        return Ok(distributed::init().unwrap());
    }
    let options = "--allow-run-as-root --oversubscribe --bind-to none --timeout 300 --mca mpi_yield_when_idle 1 \
                   --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo -n";
    let mut command = Command::new("mpirun");
    command.args(options.split(' ')).arg(ranks.to_string()).arg(std::env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()]);
    Err(command.envs(variables.iter().copied()).output().expect("mpirun is installed"))
}

fn in_ranks(ranks: usize, variables: &[(&str, &str)], test: impl FnOnce(&Group)) {
    match launch(ranks, variables) {
        Ok(world) => test(&world),
        Err(output) => {
            let (out, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
            assert!(output.status.success() && out.matches("1 passed").count() == ranks, "{out}{errors}");
        }
    }
}

/// Two ranks run `test`, and the job fails with this one message.
fn assert_job_fails(message: &str, test: impl FnOnce(&Group)) {
    match launch(2, &[("FERROFUSE_TIMEOUT", "2")]) {
        Ok(world) => test(&world),
        Err(output) => {
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success() && errors.contains(message), "{errors}");
            assert_eq!(errors.matches("error: ").count(), 1, "{errors}");
        }
    }
}

fn fixture() -> BTreeMap<String, Array> {
    io::load_npz(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/collectives.npz")).unwrap().into_iter().collect()
}

fn check_against_numpy(group: &Group) {
    let (fixture, rank, size) = (fixture(), group.rank(), group.size());
    let own = |key: String| fixture[&key].slice(s![rank]);
    let dtypes: Vec<DType> = DType::ALL.iter().copied().filter(|&dtype| Device::current().supports(dtype)).collect();
    for (name, collective) in COLLECTIVES {
        let each = |inputs: &Vec<Array>| inputs.iter().map(|x| collective(x, group)).collect::<Vec<_>>();
        let inputs: Vec<Array> =
            dtypes.iter().map(|&dtype| own(format!("{:?}", Kind::of(dtype))).astype(dtype)).collect();
        // The third call replays a recording.
        let compiled = compile(each);
        for run in 0..5 {
            let outputs = if run == 0 { each(&inputs) } else { compiled.call(&inputs) };
            eval(&outputs).unwrap();
            for (output, &dtype) in outputs.iter().zip(&dtypes) {
                let expected = own(format!("{name} {size} {:?}", Kind::of(dtype)));
                assert_eq!((output.shape(), output.dtype()), (expected.shape(), dtype), "{name}");
                assert_eq!(floats(output), floats(&expected), "{name} of {dtype} in run {run}");
            }
        }

        let (x, expected) = (own("Float".to_owned()), own(format!("{name} {size} Float")));
        let positions = Array::arange(expected.size()) + rank * expected.size();
        let weights = positions.astype(DType::F32).cos().reshape(expected.shape());
        for &dtype in dtypes.iter().filter(|dtype| dtype.is_float()) {
            let gradient = grad(|x: &Array| (collective(x, group).astype(DType::F32) * &weights).sum(..));
            let tolerance =
                [(DType::F16, 2e-3), (DType::BF16, 1.6e-2)].iter().find(|half| half.0 == dtype).map(|half| half.1);
            for got in [gradient(&x.astype(dtype)), compile(&gradient).call(&x.astype(dtype))] {
                assert_close(
                    &floats(&got),
                    &floats(&own(format!("{name} {size} gradient"))),
                    tolerance.unwrap_or(2e-5),
                );
            }
        }

        // Complex numbers have no order.
        if !["all_max", "all_min"].contains(&name) {
            let (z, apply) = (complex(&x, &(&x * 2)), |z: &Array| collective(z, group));
            for got in [apply(&z), compile(apply).call(&z)] {
                assert_eq!(
                    floats(&got.view_as_real()),
                    floats(&stack(&[&expected, &(&expected * 2)], -1)),
                    "{name} of c64"
                );
            }
        }

        let batch = vmap(|x: &Array| collective(x, group))(&stack(&[x.clone(), &x * 2], 0));
        assert_eq!(floats(&batch), floats(&stack(&[expected.clone(), &expected * 2], 0)), "{name} under vmap");
        if name != "send_and_recv" {
            // Each is homogeneous, so its derivative along its own input is its value.
            let (value, tangent) = jvp(|x: &Array| collective(x, group), &x, &x);
            assert_eq!((floats(&value), floats(&tangent)), (floats(&expected), floats(&expected)), "{name} under jvp");
        }

        // A large array takes two rounds, and this size divides by no number of ranks but 1.
        if name.starts_with("all_") && name != "all_gather" {
            let large = |x: &Array| x.flatten().take(&(Array::arange(20_011) % 24), 0);
            assert_eq!(floats(&collective(&large(&x), group)), floats(&large(&expected)), "{name} of a large array");
        }
    }
}

#[test]
fn a_process_by_itself_is_a_group_of_one_whose_collectives_cost_nothing() {
    let world = distributed::init().unwrap();
    assert_eq!((world.rank(), world.size(), world.transport()), (0, 1, "none"));
    check_against_numpy(&world.split(3, 0).unwrap());
    crate::support::on_own_stream(|_| {
        let x = crate::support::evaluated(Array::ones(&[4], DType::F32).exp());
        let results: Vec<Array> = COLLECTIVES[..6].iter().map(|(_, collective)| collective(&x, &world)).collect();
        assert_eq!(crate::support::launches(&results), 0);
        assert!(distributed::send(&x, 0, &world).check().unwrap_err().to_string().contains("cannot send to itself"));
        assert!(all_max(&x.astype(DType::C64), &world).check().unwrap_err().to_string().contains("no order"));
        assert!(broadcast(&x, 1, &world).check().unwrap_err().to_string().contains("has no rank 1"));
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_collectives_equal_numpys_in_groups_of_two_three_and_four() {
    in_ranks(4, &[], |world| {
        let rank = world.rank();
        check_against_numpy(world);
        let (pair, three_and_one) = (world.split(rank % 2, 9 - rank).unwrap(), world.split(rank / 3, 0).unwrap());
        assert_eq!((pair.rank(), pair.size()), (1 - rank / 2, 2));
        assert_eq!((three_and_one.rank(), three_and_one.size()), (rank % 3, if rank < 3 { 3 } else { 1 }));
        check_against_numpy(&pair);
        check_against_numpy(&three_and_one);
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_collectives_run_in_the_order_in_which_they_were_made() {
    in_ranks(2, &[], |world| {
        let sums = |x: &Array| [all_sum(x, world), all_sum(&(x * 10), world)];
        let (x, first) = (Array::scalar(1 + world.rank() as i32), world.rank());
        let lazy = sums(&x);
        assert_eq!([first, 1 - first].map(|at| lazy[at].item::<i32>().unwrap()), [[3, 30], [30, 3]][first]);
        let difference = compile(|x: &Array| {
            let sums = sums(x);
            &sums[first] - &sums[1 - first]
        });
        assert_eq!(difference.call(&x).item::<i32>().unwrap(), [-27, 27][first]);

        let other = 1 - world.rank();
        let passed = if first == 0 {
            distributed::send(&x, other, world)
        } else {
            distributed::recv(&[0; 0], DType::I32, other, world)
        };
        assert_eq!(passed.item::<i32>().unwrap(), 1);
        assert_eq!((world.traffic().calls, world.traffic().bytes), (5, [20, 16][first]));
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_messages_to_one_rank_keep_their_order_whichever_is_evaluated_first() {
    in_ranks(2, &[], |world| {
        let message = |value: i32| match world.rank() {
            0 => distributed::send(&Array::scalar(value), 1, world),
            _ => distributed::recv(&[], DType::I32, 0, world),
        };
        for late_rank in 0..2 {
            let messages = [message(10), message(20)];
            if world.rank() == late_rank {
                eval(&messages[1]).unwrap();
            }
            assert_eq!(messages.map(|message| message.item::<i32>().unwrap()), [10, 20]);
        }

        // The same for collectives on complex arrays, of which only a part is kept.
        let sums = [1, 10].map(|value| all_sum(&Array::scalar(value).astype(DType::C64), world).real());
        eval(&sums[world.rank()]).unwrap();
        assert_eq!(sums.map(|sum| sum.item::<f32>().unwrap()), [2.0, 20.0]);
    });
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_an_input_that_is_not_read_has_a_zero_gradient_even_if_the_cotangent_is_infinite() {
    in_ranks(2, &[], |world| {
        let gradient = grad(|x: &Array| broadcast(x, 0, world) * f64::INFINITY)(&Array::scalar(1.0f32));
        assert_eq!(floats(&gradient), [[f32::INFINITY], [0.0]][world.rank()]);
    });
}

#[test]
fn bad_placements_are_errors() {
    let (world, here) = (distributed::init().unwrap(), Placement::Rank(0));
    let x = Array::scalar(3.0f32);
    let refusal = |stages: &Stages, placements: &[Placement], results: &[(&Array, Vec<Placement>)]| {
        stages.distribute(placements, results, &world).unwrap_err().to_string()
    };
    let mut stages = Stages::begin();
    assert!(refusal(&stages, &[here], &[(&x, vec![here])]).contains("needs an input"));
    let hidden = stages.input(&x) * 2;
    stages.enter(1);
    let output = hidden + 1;
    let results = [(&output, vec![Placement::Everywhere])];
    assert!(refusal(&stages, &[here, here], &[]).contains("needs a result"));
    assert!(refusal(&stages, &[here], &results).contains("stage 1 has no placement"));
    assert!(refusal(&stages, &[here, Placement::Rank(1)], &results).contains("has no rank 1"));
    assert_eq!(floats(&stages.distribute(&[here, here], &results, &world).unwrap()[0]), [7.0]);
}

#[test]
#[ignore = "needs an NVIDIA card, NCCL and Open MPI"]
fn nccl_collectives_equal_numpys_in_a_communicator_of_one() {
    in_ranks(1, &[("FERROFUSE_COLLECTIVES", "nccl"), ("FERROFUSE_DEVICE", "cuda")], |world| {
        assert_eq!(world.transport(), "nccl");
        check_against_numpy(world);
        assert_eq!(world.traffic().calls, 0);
    });
}

/// Rank 0 waits in a collective, while rank 1 does something else.
fn wait_for_rank_1(world: &Group, instead: impl FnOnce()) {
    if world.rank() == 0 { eval(&all_sum(&Array::scalar(1), world)).unwrap() } else { instead() }
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_end_with_the_message_of_the_one_that_fails() {
    assert_job_fails("error: rank 1: no good", |world| wait_for_rank_1(world, || distributed::abort("no good")));
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_do_not_wait_for_one_that_has_ended() {
    assert_job_fails("rank 1 has ended, and this one still waits for it", |world| wait_for_rank_1(world, || ()));
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_do_not_wait_for_one_that_is_silent() {
    let stop = || drop(Command::new("sh").arg("-c").arg(format!("kill -STOP {}", std::process::id())).status());
    assert_job_fails("rank 0 has not heard from rank 1 for 2 s", |world| wait_for_rank_1(world, stop));
}

#[test]
#[ignore = "needs Open MPI"]
fn mpi_ranks_whose_shapes_differ_fail() {
    assert_job_fails("rank 0 sent an array of 4 bytes, where 8 were expected", |world| match world.rank() {
        0 => eval(&distributed::send(&Array::scalar(1i32), 1, world)).unwrap(),
        _ => eval(&distributed::recv(&[2], DType::I32, 0, world)).unwrap(),
    });
}
