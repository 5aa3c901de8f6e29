//! Draws a run's losses as an SVG chart.

use ferrofuse_lm::finetune::History;

/// The edges of the plot, in a picture of 720 by 400.
const LEFT: f64 = 60.0;
const RIGHT: f64 = 690.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 350.0;
/// A longer run is drawn as the means of equal stretches.
const MAX_POINTS: usize = 600;
const TRAINING_COLOUR: &str = "#2563eb";
const HELD_OUT_COLOUR: &str = "#c2410c";

/// An axis from 0 with round ticks, and where its ends are in the picture.
struct Axis {
    tick: f64,
    ticks: usize,
    ends: [f64; 2],
}

impl Axis {
    fn new(largest: f64, min_tick: f64, ends: [f64; 2]) -> Axis {
        let rough = (largest / 6.0).max(min_tick);
        let power = 10f64.powf(rough.log10().floor());
        let tick = [1.0, 2.0, 5.0].map(|x| x * power).into_iter().find(|&tick| tick >= rough).unwrap_or(10.0 * power);
        Axis { tick, ticks: ((largest / tick).ceil() as usize).max(1), ends }
    }

    fn position(&self, value: f64) -> f64 {
        self.ends[0] + (self.ends[1] - self.ends[0]) * value / (self.tick * self.ticks as f64)
    }

    /// Each tick's position and label.
    fn marks(&self) -> impl Iterator<Item = (f64, f32)> {
        (0..=self.ticks).map(|index| index as f64 * self.tick).map(|value| (self.position(value), value as f32))
    }
}

pub fn svg(history: &History) -> String {
    let steps = history.losses.len();
    let stretch = history.losses.len().div_ceil(MAX_POINTS).max(1);
    let mean = |losses: &[f32]| losses.iter().sum::<f32>() / losses.len() as f32;
    let training: Vec<(usize, f32)> = (0..).step_by(stretch).zip(history.losses.chunks(stretch).map(mean)).collect();
    let highest = training.iter().chain(&history.held_out).map(|&(_, loss)| loss).fold(0.0, f32::max);
    let x_axis = Axis::new(steps as f64, 1.0, [LEFT, RIGHT]);
    let y_axis = Axis::new(highest.into(), 0.001, [BOTTOM, TOP]);

    let mut parts =
        vec![text(LEFT - 8.0, TOP - 18.0, "end", "loss"), text(LEFT.midpoint(RIGHT), 390.0, "middle", "step")];
    parts.extend(x_axis.marks().map(|(x, step)| text(x, BOTTOM + 20.0, "middle", &step.to_string())));
    for (y, loss) in y_axis.marks() {
        parts.push(format!(r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#ddd"/>"##));
        parts.push(text(LEFT - 8.0, y + 4.0, "end", &loss.to_string()));
    }
    let series =
        [("training", TRAINING_COLOUR, &training, 540.0), ("held out", HELD_OUT_COLOUR, &history.held_out, 630.0)];
    for (name, colour, points, legend) in series.into_iter().filter(|(_, _, points, _)| !points.is_empty()) {
        let point = |&(step, loss): &(usize, f32)| {
            format!("{:.1},{:.1}", x_axis.position(step as f64), y_axis.position(loss.into()))
        };
        let points = points.iter().map(point).collect::<Vec<_>>().join(" ");
        parts.push(format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
        parts.push(format!(r#"<path d="M{legend} 18h-16" stroke="{colour}" stroke-width="2"/>"#));
        parts.push(text(legend + 6.0, 22.0, "start", name));
    }
    let open =
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" font-family="sans-serif" font-size="13">"#;
    format!("{open}\n<rect width=\"720\" height=\"400\" fill=\"white\"/>\n{}\n</svg>\n", parts.join("\n"))
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}
