//! Files and printing, against what NumPy and safetensors wrote in `scripts/make_file_fixtures.py`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use ferrofuse::{Array, DType, Device, ErrorKind, Result, io, s};
use tempfile::TempDir;

use crate::support::{floats, noise, noisy, on_own_stream};

const NPY: &[u8] = include_bytes!("fixtures/f32.npy");
const TYPES_NPZ: &[u8] = include_bytes!("fixtures/types.npz");
const FORMS_NPZ: &[u8] = include_bytes!("fixtures/forms.npz");
const PRINTED_NPZ: &[u8] = include_bytes!("fixtures/printed.npz");
const SAFETENSORS: &[u8] = include_bytes!("fixtures/types.safetensors");

type Named = BTreeMap<String, Array>;
type Loader = fn(&Path) -> Result<Named>;

const LOAD_NPY: Loader = |path| Ok(Named::from([(String::new(), io::load_npy(path)?)]));
const LOAD_NPZ: Loader = |path| io::load_npz(path);
const LOAD_SAFETENSORS: Loader = |path| io::load_safetensors(path);

fn scratch() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sample");
    (folder, path)
}

/// The arrays of a file with these bytes, which is gone by the time they are used.
fn load(loader: Loader, bytes: &[u8]) -> Result<Named> {
    let (_folder, path) = scratch();
    fs::write(&path, bytes).unwrap();
    loader(&path)
}

#[test]
fn rows_are_read_from_shards_in_files_and_in_memory() {
    let ((_folder, path), table) = (scratch(), Array::arange(300_000).reshape(&[-1, 3]));
    io::save_safetensors(&path, [("table", &table)]).unwrap();
    let last =
        Array::from_host(std::sync::Arc::new([-1i32, -2, -3].map(i32::to_le_bytes).concat()), &[1, 3], DType::I32);
    let shards = [io::load_safetensors(&path).unwrap()["table"].clone(), last];
    let read = |ids: &[i32]| io::read_rows(&shards, &Array::from_slice(ids, &[ids.len()]))?.to_vec::<i32>();
    assert_eq!(
        read(&[7, 8, 99_999, 100_000, 7]).unwrap(),
        [21, 22, 23, 24, 25, 26, 299_997, 299_998, 299_999, -1, -2, -3, 21, 22, 23]
    );
    assert_eq!(io::read_rows(&shards, &Array::arange(0)).unwrap().shape(), [0, 3]);
    for (outcome, mention) in [(read(&[100_001]), "no row 100001"), (read(&[-1]), "no row -1")] {
        assert!(outcome.unwrap_err().to_string().contains(mention));
    }
    assert!(io::read_rows(&[table], &Array::from([0])).unwrap_err().to_string().contains("as they were loaded"));
    fs::write(&path, b"other").unwrap();
    assert!(read(&[0]).unwrap_err().to_string().contains("changed while it was in use"));
}

fn dtypes() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|&dtype| Device::current().supports(dtype))
}

fn counting(dtype: DType) -> Array {
    Array::arange(24).reshape(&[2, 3, 4]).astype(dtype)
}

#[track_caller]
fn assert_same(got: &Array, want: &Array) {
    assert_eq!(got.to_bytes().unwrap(), want.to_bytes().unwrap());
    assert_eq!((got.shape(), got.dtype()), (want.shape(), want.dtype()));
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.err().expect("it should fail");
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

#[test]
fn every_type_that_numpy_and_safetensors_wrote() {
    let (npz, tensors) = (load(LOAD_NPZ, TYPES_NPZ).unwrap(), load(LOAD_SAFETENSORS, SAFETENSORS).unwrap());
    for dtype in dtypes() {
        assert_same(&tensors[dtype.name()], &counting(dtype));
        if dtype != DType::BF16 {
            assert_same(&npz[dtype.name()], &counting(dtype));
        }
    }
    assert_refused(tensors["f8"].check(), ErrorKind::DType, &["sample", "`f8`", "F8_E4M3"]);
}

#[test]
fn every_version_and_order_of_npy() {
    let forms = load(LOAD_NPZ, FORMS_NPZ).unwrap();
    for name in ["version2", "version3", "fortran", "big_endian"] {
        assert_same(&forms[name], &counting(DType::F32));
    }
    assert_same(&forms["big_endian_fortran"], &counting(DType::I16));
    assert_same(&forms["scalar"], &Array::scalar(7));
    assert_same(&forms["empty"], &Array::zeros(&[2, 0], DType::F32));
    assert_same(&forms["complex"], &Array::zeros(&[1], DType::C64));
    assert_refused(forms["records"].check(), ErrorKind::DType, &["named fields"]);
}

#[test]
fn our_npy_has_numpys_bytes() {
    let (_folder, path) = scratch();
    io::save_npy(&path, &counting(DType::F32)).unwrap();
    assert_eq!(fs::read(&path).unwrap(), NPY);
}

#[test]
fn what_is_saved_comes_back() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = std::env::var_os("FERROFUSE_KEEP_FILES").map_or(scratch.path().into(), PathBuf::from);
    let mut arrays: Named = dtypes().map(|dtype| (dtype.to_string(), counting(dtype).t())).collect();
    let odd = [("one", Array::scalar(3u8)), ("none", Array::zeros(&[0, 2], DType::F16)), ("é", noisy(&[3], 1))];
    arrays.extend(odd.map(|(name, array)| (name.to_owned(), array)));
    let metadata = BTreeMap::from([("note".to_owned(), "a \"quoted\" é".to_owned())]);

    io::save_npz(folder.join("plain.npz"), &arrays).unwrap();
    io::save_npz_compressed(folder.join("compressed.npz"), &arrays).unwrap();
    io::save_safetensors_with_metadata(folder.join("all.safetensors"), &arrays, &metadata).unwrap();
    let [plain, compressed] = ["plain.npz", "compressed.npz"].map(|name| io::load_npz(folder.join(name)).unwrap());
    let (tensors, read_metadata) = io::load_safetensors_with_metadata(folder.join("all.safetensors")).unwrap();
    assert_eq!(read_metadata, metadata);
    for (name, array) in &arrays {
        let path = folder.join(format!("{name}.npy"));
        io::save_npy(&path, array).unwrap();
        for loaded in [&io::load_npy(&path).unwrap(), &plain[name], &compressed[name], &tensors[name]] {
            assert_same(loaded, array);
        }
    }
}

#[test]
fn names_in_an_npz_file_are_not_paths() {
    let (_folder, path) = scratch();
    let names = ["../up", "/root", "a//b", "a\\b", "dense/kernel:0", "é:0"];
    io::save_npz(&path, names.map(|name| (name, Array::scalar(1)))).unwrap();
    assert!(io::load_npz(&path).unwrap().keys().eq(names));
}

#[test]
fn mapped_arrays_can_be_saved_over_their_own_file() {
    let ((_folder, path), x) = (scratch(), noisy(&[3000], 1));
    io::save_safetensors(&path, [("x", &x), ("y", &x)]).unwrap();
    let mut old = io::load_safetensors(&path).unwrap();
    io::save_safetensors(&path, [("x", old.remove("x").unwrap() * 2)]).unwrap();
    assert_same(&old["y"], &x);
    assert_same(&io::load_safetensors(&path).unwrap()["x"], &(x * 2));
}

/// Windows refuses the writer instead.
#[cfg(unix)]
#[test]
fn a_file_that_is_written_in_place_changes_no_array() {
    let zeros: fn(&Path) = |path| fs::write(path, vec![0; fs::metadata(path).unwrap().len() as usize]).unwrap();
    let cut: fn(&Path) = |path| fs::write(path, []).unwrap();
    let (large, small) = (noisy(&[300_001], 1), noisy(&[7], 2));
    // A file that is open for writing cannot be guarded, so its tensors are read rather than mapped.
    for (change, has_writer) in [(zeros, false), (cut, false), (zeros, true), (cut, true)] {
        let (_folder, path) = scratch();
        io::save_safetensors(&path, [("a", &small), ("b", &large), ("c", &large), ("d", &small)]).unwrap();
        let writer = has_writer.then(|| fs::File::options().write(true).open(&path).unwrap());
        let arrays = io::load_safetensors(&path).unwrap();
        ferrofuse::eval(&[arrays["a"].clone(), arrays["b"].clone()]).unwrap();
        change(&path);
        assert_same(&arrays["a"], &small);
        assert_same(&arrays["b"], &large);
        for unread in ["c", "d"] {
            assert_refused(arrays[unread].to_bytes(), ErrorKind::Io, &["sample", "changed"]);
        }
        drop(writer);
    }
}

#[test]
fn a_large_file_may_be_replaced_or_removed_before_its_arrays_are_read() {
    let ((_folder, path), x) = (scratch(), noisy(&[300_001], 1));
    io::save_safetensors(&path, [("x", &x), ("y", &x)]).unwrap();
    let old = io::load_safetensors(&path).unwrap();
    io::save_safetensors(&path, [("x", &old["x"] * 2)]).unwrap();
    let new = io::load_safetensors(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert_same(&old["y"], &x);
    assert_same(&new["x"], &(x * 2));
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    on_own_stream(|stream| {
        let (folder, path) = scratch();
        fs::write(&path, "old").unwrap();
        stream.set_memory_limit(1 << 16);
        let (small, large) = (counting(DType::F32), Array::arange(1 << 20).exp());
        let both = [("a", &small), ("b", &large)];
        for result in [io::save_npy(&path, &large), io::save_npz(&path, both), io::save_safetensors(&path, both)] {
            assert_refused(result, ErrorKind::OutOfMemory, &["sample"]);
        }
        assert_refused(io::save_npy(&path, &small.reshape(&[5])), ErrorKind::Shape, &["reshape"]);
        assert_refused(io::save_npz(&path, [("a", &small), ("a", &small)]), ErrorKind::Value, &["`a`"]);
        assert_refused(io::save_safetensors(&path, [("__metadata__", &small)]), ErrorKind::Value, &["reserved"]);
        assert_refused(io::save_npy(folder.path().join("no/such"), &small), ErrorKind::Io, &["such"]);
        assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".to_vec(), 1));
    });
}

#[cfg(unix)]
#[test]
fn saving_keeps_links_and_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (folder, path) = scratch();
    let link = folder.path().join("link");
    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&path, &link).unwrap();
    io::save_npy(&link, &counting(DType::F32)).unwrap();
    assert!(link.is_symlink() && fs::read(&path).unwrap() == NPY);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn damage_is_an_error_that_names_the_file_and_the_array() {
    let format = |loader, bytes: &[u8], words: &[&str]| {
        assert_refused(load(loader, bytes), ErrorKind::Format, &[words, &["sample"]].concat());
    };
    let tensors = |entry: &str| {
        let header = format!(r#"{{"w":{{"dtype":"F32",{entry}}}}}"#);
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 8]].concat()
    };
    for (entry, cause) in [
        (r#""shape":[3],"data_offsets":[0,12]"#, "cut short"),
        (r#""shape":[3],"data_offsets":[0,8]"#, "does not match"),
        (r#""shape":[4294967296,4294967296],"data_offsets":[0,0]"#, "does not match"),
        (r#""shape":[1],"data_offsets":[4,8]"#, "starts at"),
        (r#""shape":[-2],"data_offsets":[0,8]"#, "-2"),
        (r#""shape":[2],"data_offsets":[8]"#, "`data_offsets`"),
        (r#""data_offsets":[0,8]"#, "`shape`"),
    ] {
        format(LOAD_SAFETENSORS, &tensors(entry), &["`w`", cause]);
    }
    format(LOAD_SAFETENSORS, &[], &["cut short"]);
    format(LOAD_SAFETENSORS, b"version https://git-lfs.github.com/spec/v1\n", &["git lfs pull"]);

    let npy = |shape: &str| {
        let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}");
        [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat()
    };
    format(LOAD_NPY, &npy("(1000000000000,)"), &["cut short"]);
    format(LOAD_NPY, &npy("(4294967296, 4294967296)"), &["too large"]);
    format(LOAD_NPY, &npy("(-1,)"), &["`shape`"]);
    format(LOAD_NPY, TYPES_NPZ, &["not a .npy"]);

    let mut flipped = FORMS_NPZ.to_vec();
    flipped[200] ^= 1;
    format(LOAD_NPZ, &flipped, &["`version2`", "checksum"]);
    assert_refused(io::load_npy(scratch().1), ErrorKind::Io, &["sample"]);
}

#[test]
fn readers_survive_random_damage() {
    let files = [(LOAD_NPY, NPY), (LOAD_NPZ, TYPES_NPZ), (LOAD_NPZ, FORMS_NPZ), (LOAD_SAFETENSORS, SAFETENSORS)];
    for (loader, whole) in files {
        for seed in 0..100 {
            let draws = noise(7, seed);
            let below = |draw: usize, end: usize| ((draws[draw] + 1.0) / 2.0 * end as f32) as usize % end;
            assert!(load(loader, &whole[..below(0, whole.len())]).is_err(), "a file that is cut short was accepted");
            let mut bytes = whole.to_vec();
            bytes[below(1, whole.len())] = below(2, 256) as u8;
            bytes[below(3, whole.len())] = b"0129-,([\xff"[below(4, 9)];
            // Damage to the elements themselves cannot always be noticed, but what loads must be readable.
            for array in load(loader, &bytes).unwrap_or_default().values().filter(|array| array.check().is_ok()) {
                assert_eq!(array.to_bytes().unwrap().len(), array.nbytes());
            }
        }
    }
}

#[test]
fn arrays_print_as_numpy_prints_them() {
    let cases = load(LOAD_NPZ, PRINTED_NPZ).unwrap();
    let texts = cases.iter().filter_map(|(name, text)| Some((&cases[name.strip_suffix(".text")?], text)));
    let usable: Vec<_> = texts.filter(|(array, _)| array.check().is_ok()).collect();
    assert!(usable.len() > 20);
    for (array, text) in usable {
        assert_eq!(array.to_string(), String::from_utf8(text.to_bytes().unwrap()).unwrap());
    }
    assert_eq!(Array::from_slice(&[0.1f32, 3.3], &[2]).astype(DType::BF16).to_string(), "[0.1 3.3]");
    assert!(counting(DType::F32).reshape(&[5]).to_string().starts_with("Array(failed: reshape"));
}

#[test]
fn printing_a_large_array_fetches_only_its_corners() {
    on_own_stream(|stream| {
        let x = Array::arange(1 << 30).reshape(&[1 << 15, 1 << 15]).slice(s![..;-1, ..]) + 1;
        assert!(x.to_string().ends_with("[         1          2          3 ...      32766      32767      32768]]"));
        assert!(stream.memory().peak < 1 << 16);
        assert_eq!(floats(&x.slice(s![-1.., ..2])), [1.0, 2.0]);
    });
}
