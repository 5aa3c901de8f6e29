//! Tests the manual. The Rust blocks of the pages below run as doctests, and the unit tests check links and tables.

#[cfg(test)]
mod tests;

/// Makes each page the documentation of an empty module, so that rustdoc runs its examples.
macro_rules! pages {
    ($($module:ident = $path:literal,)+) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../../", $path))]
            mod $module {}
        )+

        #[cfg(test)]
        const PAGES_WITH_DOCTESTS: &[&str] = &[$($path),+];
    };
}

pages! {
    readme = "README.md",
    arrays = "docs/arrays.md",
    debugging = "docs/debugging.md",
    distributed = "docs/distributed.md",
    engine = "docs/engine.md",
    fast = "docs/fast.md",
    files = "docs/files.md",
    hub = "docs/hub.md",
    images = "docs/images.md",
    models = "docs/models.md",
    numerics = "docs/numerics.md",
    quantisation = "docs/quantisation.md",
    training = "docs/training.md",
    transforms = "docs/transforms.md",
    adding_a_back_end = "docs/internals/adding-a-back-end.md",
    adding_a_family = "docs/internals/adding-a-family.md",
    adding_an_op = "docs/internals/adding-an-op.md",
}
