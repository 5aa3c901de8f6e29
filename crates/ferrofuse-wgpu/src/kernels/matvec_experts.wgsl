// A sum over the experts of a token. SUMMED_EXPERTS neighbouring teams take one expert each, and the first finishes the
// points.
alias Loaded = array<f32, SUMMED_EXPERTS>;
var<workgroup> expert_results: array<f32, THREADS>;

fn loaded(thread: u32, own: vec4<f32>) -> Loaded {
    expert_results[thread] = own.x;
    workgroupBarrier();
    var results: Loaded;
    for (var expert = 0u; expert < SUMMED_EXPERTS; expert++) {
        results[expert] = expert_results[(thread + expert * TEAM) % THREADS];
    }
    workgroupBarrier();
    return results;
}
