//! The switches of `FERROFUSE_WGPU`, which turn optional features off and force limits down.

use ferrofuse_ir::{BackendError, Result};
use wgpu::Features;

/// The optional features that kernels use, by the names that switch them off.
pub(crate) const FEATURES: [(&str, Features); 6] = [
    ("subgroups", Features::SUBGROUP),
    ("f16", Features::SHADER_F16),
    ("i16", Features::SHADER_I16),
    ("i64", Features::SHADER_INT64),
    ("f64", Features::SHADER_F64),
    ("matrices", Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
];

/// What a user or a test has asked to give up. The default gives up nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    /// Features that stay unused even if the adapter has them.
    pub off: Features,
    /// A cap on the bytes of one binding.
    pub binding_bytes: Option<usize>,
    /// A cap on the buffers of one shader.
    pub buffers: Option<usize>,
    /// A cap on the workgroups of one dispatch.
    pub groups: Option<usize>,
    /// Whether compiling a kernel also translates it for an Apple GPU, and fails if that does. The device then
    /// also guards against silent failures as it does on Metal.
    pub check_metal: bool,
}

impl Settings {
    /// The settings in `FERROFUSE_WGPU`, followed by those in `more`.
    pub fn from_env(more: &str) -> Result<Settings> {
        Settings::parse(&format!("{},{more}", std::env::var("FERROFUSE_WGPU").unwrap_or_default()))
    }

    fn parse(list: &str) -> Result<Settings> {
        let mut settings = Settings::default();
        for word in list.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            if !settings.apply(word) {
                let switches = FEATURES.map(|(name, _)| format!("no-{name}")).join(", ");
                return Err(BackendError::Unusable(format!(
                    "FERROFUSE_WGPU: cannot use `{word}`; the settings are {switches}, plain, check-metal, \
                     binding=SIZE (4K or more), buffers=N (8 or more) and groups=N (1 or more)"
                )));
            }
        }
        Ok(settings)
    }

    /// Applies one setting, and says whether it is valid.
    fn apply(&mut self, word: &str) -> bool {
        if let Some((name, value)) = word.split_once('=') {
            let (cap, least) = match name {
                "binding" => (&mut self.binding_bytes, 4096),
                "buffers" => (&mut self.buffers, 8),
                "groups" => (&mut self.groups, 1),
                _ => return false,
            };
            *cap = parse_size(value).filter(|&value| value >= least);
            return cap.is_some();
        }
        match word {
            "plain" => self.off = Features::all(),
            "check-metal" => self.check_metal = true,
            _ => match FEATURES.iter().find(|(name, _)| word.strip_prefix("no-") == Some(name)) {
                Some(&(_, feature)) => self.off |= feature,
                None => return false,
            },
        }
        true
    }
}

/// A number with an optional `K`, `M` or `G`, in powers of 1024.
fn parse_size(text: &str) -> Option<usize> {
    let units = [('K', 1 << 10), ('M', 1 << 20), ('G', 1 << 30)];
    let scaled = units.iter().find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let (digits, unit) = scaled.unwrap_or((text, 1));
    digits.parse::<usize>().ok()?.checked_mul(unit)
}

/// Whether `FERROFUSE_DEBUG` asks for kernels as Metal source.
pub(crate) fn wants_metal_source() -> bool {
    std::env::var("FERROFUSE_DEBUG").is_ok_and(|list| list.split(',').any(|word| word.trim() == "metal"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_switches_and_limits() {
        let settings = Settings::parse("no-subgroups, no-i64,binding=1M,buffers=8,").unwrap();
        assert_eq!(settings.off, Features::SUBGROUP | Features::SHADER_INT64);
        assert_eq!((settings.binding_bytes, settings.buffers, settings.groups), (Some(1 << 20), Some(8), None));
        assert_eq!(Settings::parse("").unwrap(), Settings::default());
    }

    #[test]
    fn names_a_setting_that_it_cannot_use() {
        for word in ["subgroups", "no-colour", "binding=1X", "binding=16", "buffers=7", "groups=0", "size=1"] {
            let message = Settings::parse(&format!("plain,{word}")).unwrap_err().to_string();
            assert!(message.contains(&format!("`{word}`")), "{message}");
        }
    }
}
