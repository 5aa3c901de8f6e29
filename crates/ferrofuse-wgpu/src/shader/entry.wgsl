// The entry point of every shader. A grid may be cut into dispatches, each with its own first group.
struct Arguments { first_group: u32, zero: u32,$fields }
@group(0) @binding(0) var<uniform> args: Arguments;
const THREADS = $threadsu;
const APPROXIMATE_DIVISION = $hardware;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    run(args.first_group + group.x, thread);
}
