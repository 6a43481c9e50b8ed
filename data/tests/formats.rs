//! The user's own data gives the same result in every form, or a message that names the cause.

mod files;

use std::{
    fs,
    io::{Cursor, Write},
    path::{Path, PathBuf},
};

use files::{open, open_with, packed, tar_gz, write};
use kshot_data::{Catalog, DataError, Preprocessing, Split, Splits};
use kshot_proto::v1::{Data, NameFiles, split};
use proptest::{prelude::*, test_runner::RngSeed};

const TINY: Preprocessing = Preprocessing { side: 2, channels: 3, invert: false, crop: None, bicubic: false };
/// The rows of the fixtures, in the order of their classes.
const ROWS: [usize; 4] = [1, 3, 0, 2];
const CLEAN: &str = "label,p,q,r\né,-1,-0.75,-0.5\nb,-0.25,0,0.25\né,0.5,0.75,1\nb,1.25,1.5,1.75\n";

fn fixtures(folder: &str) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(Path::new("tests/fixtures").join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| !path.to_string_lossy().contains("labels"));
    paths.sort();
    paths
}

fn names(catalog: &Catalog) -> Vec<&str> {
    catalog.classes.iter().map(|class| class.name.as_str()).collect()
}

fn vectors() -> Vec<u8> {
    ROWS.iter()
        .flat_map(|row| (0..3).flat_map(move |column| ((row * 3 + column) as f32 / 4.0 - 1.0).to_le_bytes()))
        .collect()
}

fn png(row: usize) -> Vec<u8> {
    let (image, mut file) = (image::RgbImage::from_raw(2, 2, pixels(row)).unwrap(), Cursor::new(Vec::new()));
    image.write_to(&mut file, image::ImageFormat::Png).unwrap();
    file.into_inner()
}

fn pixels(row: usize) -> Vec<u8> {
    (0..12).map(|at| (row * 12 + at) as u8 * 5).collect()
}

fn zip(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn read(name: &str, bytes: &[u8]) -> Result<Catalog, DataError> {
    let root = tempfile::tempdir().unwrap();
    write(root.path(), name, bytes);
    open(&root.path().join(name))
}

#[track_caller]
fn assert_refused(outcome: Result<Catalog, DataError>, words: &str) {
    let error =
        outcome.and_then(|catalog| catalog.require_classes(&Data::default(), "data")).expect_err(words).to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn every_form_of_vectors_and_of_images_reads_alike() {
    for (folder, count, expected) in [("vectors", 9, vectors()), ("images", 5, ROWS.map(pixels).concat())] {
        assert_eq!(fixtures(folder).len(), count);
        for path in fixtures(folder) {
            let labels = Some(path.with_extension("labels"))
                .filter(|labels| labels.exists())
                .map(|labels| labels.display().to_string());
            let catalog = open_with(&path, Data { labels, ..Data::default() }).unwrap();
            let classes = if path.to_string_lossy().contains("numbered") { ["3", "7"] } else { ["b", "é"] };
            assert_eq!(
                (names(&catalog), packed(&catalog, TINY).unwrap()),
                (classes.to_vec(), expected.clone()),
                "{path:?}"
            );
        }
    }
}

#[test]
fn every_mode_of_image_reads_alike() {
    let catalog = open(Path::new("tests/fixtures/modes")).unwrap();
    assert_eq!(catalog.image_count(), 17);
    for image in 0..17 {
        let found = catalog.pixels(image, Preprocessing { side: 8, channels: 1, ..TINY }).unwrap();
        let is_close = |(at, value): (usize, &u8)| value.abs_diff(if at % 8 < 4 && at < 32 { 0 } else { 255 }) < 3;
        assert!(found.iter().enumerate().all(is_close), "{}: {found:?}", catalog.image_name(image));
    }
}

#[test]
fn a_table_reads_alike_however_a_spreadsheet_saved_it() {
    let european = CLEAN.replace(',', ";").replace('.', ",");
    let headless = &CLEAN[CLEAN.find('\n').unwrap() + 1..];
    let utf16: Vec<_> =
        format!("\u{feff}{}", CLEAN.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        CLEAN.to_owned(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n\r\n")),
        format!("Birds, measured in 2026;;;\n;;;\n{european};;;\n"),
        format!("sep=;\n{}", european.replace("label", " LABEL ").replace('\n', ";\n")),
        format!("My birds\n{headless}"),
        CLEAN.replace("label", "species").replace('é', "e\u{301}"),
        CLEAN.replace("label,p,q,r", "Class,0,1,2"),
        format!("# {}", CLEAN.replace(',', "  ")),
        CLEAN
            .lines()
            .enumerate()
            .map(|(at, line)| format!("{},{line}\n", if at > 0 { at.to_string() } else { String::new() }))
            .collect(),
    ];
    for file in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let catalog = read("table.csv", &file).unwrap();
        assert_eq!(
            (names(&catalog), packed(&catalog, TINY).unwrap()),
            (vec!["b", "é"], vectors()),
            "{}",
            String::from_utf8_lossy(&file)
        );
    }
}

#[test]
fn a_doubtful_table_is_refused_with_its_line() {
    for (text, words) in [
        (CLEAN.replace("0.75,1", "n/a,1").replace('\n', "\r\n"), "line 4 has \"n/a\" under \"q\""),
        (CLEAN.replace(",0,0.25", ",0"), "line 3 has \"\" under \"r\""),
        (CLEAN.replace("1.75", "1.75,2"), "line 5 has 5 cells, and line 1 has 4"),
        (CLEAN.replace("1.75", "NaN"), "line 5 has \"NaN\""),
        (CLEAN.replace("b,1", ",1"), "\"row 4\" has no class"),
        (CLEAN.replace("p,", "Label,"), "two columns called \"Label\""),
        ("label;a;b\nx;1,234;2\ny;3;4\n".to_owned(), "\"1,234\" on line 2 may be"),
        ("label;a;b\nx;1,5;2\ny;3.5;4\n".to_owned(), "line 3 has a point in a number, and line 2 a comma"),
        ("1,0,3\n2,5,4\n".to_owned(), "`data.label`"),
        ("label,split,a\nx,holdout,1\n".to_owned(), "\"holdout\", and must be train, val or test"),
        ("label,split,a\nx,train,1\nx,Test,2\n".to_owned(), "\"x\" is in both train and test"),
        ("label,group,a\nx,g,1\nx,h,2\n".to_owned(), "two groups"),
        ("label,a\n".to_owned(), "no row"),
    ] {
        assert_refused(read("table.csv", text.as_bytes()), words);
    }
    assert_refused(read("table.csv", b"label,a\n\xe9,1\n"), "not UTF-8");
}

#[test]
fn folders_archives_and_manifests_read_alike() {
    let root = tempfile::tempdir().unwrap();
    let places = ["Train/g/e\u{301}/0.png", "val/h/b/1.PNG", "Train/g/e\u{301}/2.png", "val/h/b/3.png"];
    let mut files: Vec<_> = (0..4).map(|row| (format!("birds/{}", places[row]), png(row))).collect();
    files.extend(["__MACOSX/birds/._0.png", "birds/.DS_Store"].map(|clutter| (clutter.to_owned(), vec![0])));
    files.iter().for_each(|(name, bytes)| write(&root.path().join("loose"), name, bytes));
    write(root.path(), "birds.zip", &zip(&files));
    write(root.path(), "birds.TGZ", &tar_gz(&files));
    let manifest = "File,Label,Split,Group,Domain,Notes\nbirds\\Train\\g\\é\\0.png,g/é,train,g,day,x\n./birds/val/h/b/1.PNG,h/b,valid,h,day\n\
                    birds/Train/g/é/2.png,g/é,train,g,day\nbirds/val/h/b/3.png,h/b,val,h,day\nmissing.png,z,test,z,night\n";
    write(root.path(), "loose/list.csv", manifest.as_bytes());

    let by_day = Data { domain: Some("day".to_owned()), ..Data::default() };
    let in_zip = Data { images: Some(root.path().join("birds.zip").display().to_string()), ..by_day.clone() };
    let forms = [
        ("loose", Data::default()),
        ("birds.zip", Data::default()),
        ("birds.TGZ", Data::default()),
        ("loose/list.csv", by_day),
        ("loose/list.csv", in_zip),
    ];
    for (path, keys) in forms {
        let catalog = open_with(&root.path().join(path), keys).unwrap();
        let classes: Vec<_> =
            catalog.classes.iter().map(|class| (&*class.name, class.group.as_deref(), class.published)).collect();
        assert_eq!(classes, [("g/é", Some("g"), Some(Split::Train)), ("h/b", Some("h"), Some(Split::Val))], "{path}");
        assert_eq!(packed(&catalog, TINY).unwrap(), [0, 2, 1, 3].map(pixels).concat(), "{path}");
    }
    assert_refused(open(&root.path().join("loose/list.csv")), "it names \"missing.png\", which is not in");

    write(root.path(), "outside.png", &png(0));
    for name in ["../outside.png".to_owned(), root.path().join("outside.png").display().to_string()] {
        write(root.path(), "loose/list.csv", format!("file,label\n{name},x\n").as_bytes());
        assert_refused(open(&root.path().join("loose/list.csv")), "which is not in");
    }
    fs::create_dir(root.path().join("loose/birds/val/h/empty")).unwrap();
    assert_eq!(names(&open(&root.path().join("loose")).unwrap()), ["g/é", "h/b", "h/empty"]);
    write(root.path(), "loose/birds/test/g/é/9.png", &png(1));
    assert_refused(open(&root.path().join("loose")), "\"g/é\" is in both train and test");
}

#[test]
fn folders_that_might_put_a_class_in_two_splits_are_refused() {
    for (names, words) in [
        (["train/cat/1.png", "test/2.png"], "\"test\" is in no split"),
        (["train/cat/1.png", "cat/2.png"], "\"cat\" is in both no split and train"),
        (["day/cat/1.png", "night/cat/2.png"], "\"day\" and \"night\" have classes of the same names"),
    ] {
        assert_refused(read("a.zip", &zip(&names.map(|name| (name.to_owned(), png(0))))), words);
    }
}

#[test]
fn files_name_the_classes_and_their_splits() {
    let root = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        write(root.path(), name, text.as_bytes());
        Some(root.path().join(name).display().to_string())
    };
    let table = PathBuf::from(file("table.csv", "label,group,a\n1.0,g,0\n2,g,1\n3,h,2\n").unwrap());
    let named = |text| open_with(&table, Data { class_names: file("names.txt", text), ..Data::default() });
    assert_eq!(names(&named("x\r\ny\r\n\r\nz z").unwrap()), ["x", "y", "z z"]);
    assert_refused(named("w\nx\ny\nz"), "from 0 or from 1");
    assert_refused(named("1 x\n2 y"), "no name for the label \"3\"");
    let catalog = named("  3\tx\n  1\ty\n  2\tz").unwrap();
    for (name, text, expected) in
        [("a.txt", "x/rot090\nx/rot000", "x"), ("a.json", r#"[["g", "y"]]"#, "y"), ("a.json", r#"["g"]"#, "yz")]
    {
        let files = NameFiles { test: file(name, text), ..NameFiles::default() };
        let data =
            Data { split: Some(kshot_proto::v1::Split { by: Some(split::By::Files(files)) }), ..Data::default() };
        let splits = Splits::new(&catalog.classes, &data, "data").unwrap();
        assert_eq!(splits.classes(Split::Test).map(|class| class.name.as_str()).collect::<String>(), expected);
    }
}

#[test]
fn what_expands_past_its_limit_is_refused() {
    let gzip = |bytes: &[u8]| {
        let mut file = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        file.write_all(bytes).and_then(|()| file.finish()).unwrap()
    };
    // Members of a gzip file follow one another, so this is a gigabyte.
    let zeros = gzip(&vec![0; 1 << 20]).repeat(1024);
    let mut header = tar::Header::new_gnu();
    header.set_path("class/huge.png").unwrap();
    header.set_size(1 << 30);
    header.set_cksum();
    let mut lying = zip(&[("class/huge.png".to_owned(), png(0))]);
    let directory = lying.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    lying[directory + 24..][..4].copy_from_slice(&(1_u32 << 30).to_le_bytes());
    for (name, file) in
        [("a.csv.gz", zeros.clone()), ("a.tar.gz", [gzip(header.as_bytes()), zeros].concat()), ("a.zip", lying)]
    {
        assert_refused(read(name, &file), "more than its limit of 256 MiB");
    }
    assert_refused(read("a.npy", b"\x93NUMPY\x02\0\xf0\xff\xff\xff{"), "header is longer");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    /// Whatever it accepts, it can also give.
    #[test]
    fn no_damage_crashes_a_reader(which in any::<prop::sample::Index>(), changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4), cut in 0..40_usize) {
        let path = which.get(&[fixtures("vectors"), fixtures("images")].concat()).clone();
        let mut file = kshot_data::formats::read(&path).unwrap().to_vec();
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut file) = *byte);
        file.truncate(file.len() - cut.saturating_sub(30));
        if let Ok(catalog) = read(path.file_name().unwrap().to_string_lossy().trim_end_matches(".gz"), &file) {
            prop_assert!(packed(&catalog, TINY).ok().is_none_or(|bytes| bytes.len() % catalog.image_count() == 0));
        }
    }

    #[test]
    fn no_text_crashes_the_table_reader(text in "(label|file|[ab01é#\" ,;.\t\r\n]){0,40}") {
        if let Ok(catalog) = read("table.txt", text.as_bytes()) {
            prop_assert_eq!(packed(&catalog, TINY)?.len(), 4 * catalog.image_count() * catalog.width().unwrap() as usize);
        }
    }

    #[test]
    fn any_table_comes_back_as_it_was_written(
        rows in prop::collection::vec(("[a-z=<][a-z,;\"+é]{0,6}", prop::array::uniform3(-1e6_f32..1e6)), 1..6),
        separator in prop::sample::select(&b",;\t"[..]),
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        writer.write_record(["a", "b", "c", "label"])?;
        for (label, values) in &rows {
            let number = |value: f32| format!("{value:e}").replace('.', if separator == b';' { "," } else { "." });
            writer.write_record(values.map(number).iter().chain([label]))?;
        }
        let (catalog, mut rows) = (read("table.csv", &writer.into_inner()?)?, rows);
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        prop_assert!((0..).zip(&rows).all(|(image, row)| catalog.class_of(image).name == row.0));
        prop_assert_eq!(packed(&catalog, TINY)?, Vec::from_iter(rows.iter().flat_map(|row| row.1).flat_map(f32::to_le_bytes)));
    }
}
