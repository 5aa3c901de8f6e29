//! Einstein summation, as a sequence of matrix products.

use std::borrow::Borrow;

use ferrofuse_ir::ReduceOp;

use super::helpers::example;
use super::promote::{promote_types, working_type};
use crate::error::{bail, ensure};
use crate::shape::MAX_RANK;
use crate::{Array, DType, Result};

/// Sums products of arrays, whose axes `subscripts` names with letters, as NumPy's `einsum` does.
///
/// Letters that are missing after `->` are summed over. Without `->`, the result has the letters that occur once, in
/// alphabetical order. A letter twice in one operand takes a diagonal, `...` stands for the axes that are not named,
/// and axes of size 1 broadcast. Of three or more operands, the two with the smallest product are multiplied first.
#[doc = example!(
    "let x = Array::from([[1, 2], [3, 4]]);",
    r#"assert_eq!(einsum("ij,kj->ik", &[&x, &x]).to_vec::<i32>()?, [5, 11, 11, 25]);"#,
    r#"assert_eq!(einsum("ii", &[&x]).item::<i32>()?, 5);"#,
)]
#[track_caller]
pub fn einsum(subscripts: &str, operands: &[impl Borrow<Array>]) -> Array {
    let operands: Vec<&Array> = operands.iter().map(Borrow::borrow).collect();
    Array::op("einsum", &operands, || {
        let (factors, output) = parse(subscripts, &operands)?;
        contract(factors, &output)
    })
}

/// The name of an axis: the ASCII code of its letter, or for the axes of `...`, the numbers just below [`MAX_RANK`].
type Label = usize;

/// All labels are below this.
const LABELS: usize = 128;

/// The size of the axes with each label.
type Sizes = [usize; LABELS];

/// An array with a label for each axis.
struct Factor {
    array: Array,
    labels: Vec<Label>,
}

/// The operands with their labels, and the labels of the result.
fn parse(subscripts: &str, operands: &[&Array]) -> Result<(Vec<Factor>, Vec<Label>)> {
    let subscripts = subscripts.replace(' ', "");
    let (inputs, output) = subscripts.split_once("->").map_or((&subscripts[..], None), |(a, b)| (a, Some(b)));
    let terms: Vec<&str> = inputs.split(',').collect();
    ensure!(terms.len() == operands.len(), Value, "{} subscripts for {} operands", terms.len(), operands.len());
    let mut factors = Vec::new();
    for (term, &array) in terms.into_iter().zip(operands) {
        let labels = labels(term, array.ndim().saturating_sub(term.replace("...", "").len()))?;
        ensure!(labels.len() == array.ndim(), Shape, "{term:?} does not name {} axes", array.ndim());
        factors.push(Factor { array: array.clone(), labels });
    }

    let mut counts = [0usize; LABELS];
    for factor in &factors {
        for &label in &factor.labels {
            counts[label] += 1;
        }
    }
    let Some(output) = output else {
        let is_kept = |&label: &Label| counts[label] == 1 || (label < MAX_RANK && counts[label] > 0);
        return Ok((factors, (0..LABELS).filter(is_kept).collect()));
    };
    let result = labels(output, counts[..MAX_RANK].iter().filter(|&&count| count > 0).count())?;
    let valid = (0..result.len()).all(|axis| counts[result[axis]] > 0 && !result[..axis].contains(&result[axis]));
    ensure!(valid, Value, "each letter of {output:?} must occur there once, and in an operand");
    Ok((factors, result))
}

/// The labels of one subscript, where `...` stands for `unnamed` axes.
fn labels(term: &str, unnamed: usize) -> Result<Vec<Label>> {
    let (before, after, unnamed) = term.split_once("...").map_or((term, "", 0), |(a, b)| (a, b, unnamed));
    let valid = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    ensure!(valid, Value, "{term:?} may hold only letters and one `...`");
    let letters = |text: &str| text.bytes().map(Label::from).collect::<Vec<_>>();
    Ok([letters(before), (MAX_RANK - unnamed..MAX_RANK).collect(), letters(after)].concat())
}

fn contract(factors: Vec<Factor>, output: &[Label]) -> Result<Array> {
    let dtype = factors.iter().map(|factor| factor.array.dtype()).fold(DType::Bool, promote_types);
    let sizes = sizes(&factors)?;
    let mut factors: Vec<Factor> =
        factors.into_iter().map(|factor| factor.simplified(&sizes)).collect::<Result<_>>()?;
    // Only a single matmul can stay in a half type and still round once.
    let is_single_matmul = factors.len() == 2
        && (0..2).all(|index| factors[index].labels.iter().all(|label| needed(label, &factors, &[index], output)));
    for factor in &mut factors {
        factor.array = factor.array.cast(if is_single_matmul { dtype } else { working_type(dtype) })?;
    }
    while let Some(pair @ [first, second]) = cheapest_pair(&factors, output, &sizes) {
        let kept = kept_labels(&factors, pair, output);
        let right = factors.remove(second);
        factors[first] = factors[first].times(&right, &kept)?;
    }
    factors[0].summed(&|label| output.contains(label))?.arranged(output).cast(dtype)
}

/// The size that the axes of each label broadcast to.
fn sizes(factors: &[Factor]) -> Result<Sizes> {
    let mut sizes = [1; LABELS];
    for factor in factors {
        for (&label, &size) in factor.labels.iter().zip(factor.array.shape()) {
            match sizes[label] {
                1 => sizes[label] = size,
                known if known == size || size == 1 => {}
                known => bail!(Shape, "axes of one name have the sizes {known} and {size}"),
            }
        }
    }
    Ok(sizes)
}

/// Whether the result, or a factor other than those `excluded`, has a label.
fn needed(label: &Label, factors: &[Factor], excluded: &[usize], output: &[Label]) -> bool {
    let mut others = (0..factors.len()).filter(|index| !excluded.contains(index));
    output.contains(label) || others.any(|index| factors[index].labels.contains(label))
}

/// The labels of the product of two factors.
fn kept_labels(factors: &[Factor], pair: [usize; 2], output: &[Label]) -> Vec<Label> {
    let (left, right) = (&factors[pair[0]].labels, &factors[pair[1]].labels);
    let all = left.iter().chain(right.iter().filter(|label| !left.contains(label)));
    all.copied().filter(|label| needed(label, factors, &pair, output)).collect()
}

/// The two factors whose product is the smallest.
fn cheapest_pair(factors: &[Factor], output: &[Label], sizes: &Sizes) -> Option<[usize; 2]> {
    let mut cheapest: Option<(usize, [usize; 2])> = None;
    for second in 0..factors.len() {
        for first in 0..second {
            let labels = kept_labels(factors, [first, second], output);
            let size = labels.iter().fold(1usize, |size, &label| size.saturating_mul(sizes[label]));
            if cheapest.is_none_or(|(least, _)| size < least) {
                cheapest = Some((size, [first, second]));
            }
        }
    }
    cheapest.map(|(_, pair)| pair)
}

impl Factor {
    /// The factor with each label once, and without the axes that would only broadcast.
    fn simplified(mut self, sizes: &Sizes) -> Result<Factor> {
        while let Some(axes @ [first, second]) = self.repeated_label() {
            ensure!(self.array.dim(first) == self.array.dim(second), Shape, "a diagonal needs axes of one size");
            self.array = self.array.diagonal_with(0, axes).checked()?;
            self.labels.remove(second);
            let label = self.labels.remove(first);
            self.labels.push(label);
        }
        self.summed(&|label| self.size(&[*label]) == sizes[*label])
    }

    fn repeated_label(&self) -> Option<[usize; 2]> {
        let firsts = self.labels.iter().map(|label| self.axis(label));
        firsts.enumerate().find(|(axis, first)| axis != first).map(|(axis, first)| [first, axis])
    }

    /// The factor summed along the axes whose labels `keep` rejects.
    fn summed(&self, keep: &dyn Fn(&Label) -> bool) -> Result<Factor> {
        let axes: Vec<usize> = (0..self.labels.len()).filter(|&axis| !keep(&self.labels[axis])).collect();
        let sums = self.array.reduce(ReduceOp::Sum, &axes)?.cast(self.array.dtype())?;
        let array = sums.reshaped(&self.array.shape_without(&axes))?;
        Ok(Factor { array, labels: self.labels.iter().copied().filter(keep).collect() })
    }

    /// The product of two factors, summed over all but the `kept` labels.
    fn times(&self, other: &Factor, kept: &[Label]) -> Result<Factor> {
        let left = self.summed(&|label| kept.contains(label) || other.labels.contains(label))?;
        let right = other.summed(&|label| kept.contains(label) || self.labels.contains(label))?;
        let (shared, rows): (Vec<Label>, Vec<Label>) = left.labels.iter().partition(|l| right.labels.contains(l));
        let columns: Vec<Label> = right.labels.iter().copied().filter(|label| !shared.contains(label)).collect();
        let (batch, depth): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
        let (a, b) = (left.matrices([&batch, &rows, &depth])?, right.matrices([&batch, &depth, &columns])?);
        let product = if depth.is_empty() { a * b } else { a.matmul(&b) };
        let shape = [left.shape(&batch), left.shape(&rows), right.shape(&columns)].concat();
        Ok(Factor { array: product.reshaped(&shape)?.checked()?, labels: [batch, rows, columns].concat() })
    }

    /// The array with one axis for each group of labels.
    fn matrices(&self, groups: [&[Label]; 3]) -> Result<Array> {
        self.arranged(&groups.concat()).reshaped(&groups.map(|group| self.size(group)))
    }

    fn arranged(&self, order: &[Label]) -> Array {
        self.array.transpose(order.iter().map(|label| self.axis(label)).collect::<Vec<_>>())
    }

    /// The first axis with a label.
    fn axis(&self, label: &Label) -> usize {
        self.labels.iter().take_while(|other| *other != label).count()
    }

    fn shape(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().map(|label| self.array.dim(self.axis(label))).collect()
    }

    fn size(&self, labels: &[Label]) -> usize {
        self.shape(labels).iter().product()
    }
}
