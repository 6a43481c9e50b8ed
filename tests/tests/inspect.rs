//! `kshot inspect`: each picture by the figure that checks it.

use std::fs;

use kshot_data::picture;
use kshot_tests::Sandbox;
use safetensors::SafeTensors;
use serde_json::Value;

fn numbers(values: &Value) -> Vec<f64> {
    values.as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
}

/// The figure of each picture of a section, before and after.
fn changes(section: &Value) -> Vec<(f64, f64)> {
    let of_layer = |layer: &Value| numbers(&layer["before"]).into_iter().zip(numbers(&layer["after"]));
    section.as_array().unwrap().iter().flat_map(of_layer).collect()
}

fn page(sandbox: &Sandbox, out: &str) -> String {
    fs::read_to_string(sandbox.path(out).join("inspect.html")).unwrap()
}

#[test]
fn activations_rise_errors_fall_and_the_filters_are_the_models() {
    let sandbox = Sandbox::default();
    sandbox
        .kshot("run small.toml --set method.protonet={} --set train.updates=100 --set name=<b>&' --out out")
        .succeeds();
    let figures = sandbox.kshot("inspect out --json").json();
    let [maximised, inverted, projected] =
        ["maximisation", "inversion", "deconvolution"].map(|key| changes(&figures[key]));
    assert_eq!([maximised.len(), inverted.len(), projected.len()], [32, 12, 32]);
    assert!(maximised.iter().all(|(before, after)| after > &(before + 0.1)), "{maximised:?}");
    assert!(inverted.iter().all(|(before, after)| after < &(0.5 * before)), "{inverted:?}");
    assert!(projected.iter().all(|(before, after)| after > before), "{projected:?}");
    assert!(figures["map"]["neighbours_kept"].as_f64().unwrap() > 0.7 && figures["map"]["items"] == 60);
    assert!(
        figures["feature_maps"]
            .as_array()
            .unwrap()
            .iter()
            .all(|layer| (0.05..0.99).contains(&layer["active"].as_f64().unwrap()))
    );

    let (html, file) = (page(&sandbox, "out"), fs::read(sandbox.path("out/model.safetensors")).unwrap());
    let kernel = SafeTensors::deserialize(&file).unwrap().tensor("backbone.block1.kernel").unwrap().data().to_vec();
    let filter = Vec::from_iter(kernel.as_chunks().0[7..].iter().step_by(10).map(|&bytes| f32::from_le_bytes(bytes)));
    let largest = filter.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let png = picture::png(
        filter.iter().map(|value| ((0.5 + value / largest / 2.0) * 255.0).round() as u8).collect(),
        3,
        0,
        3,
    );
    assert!(html.contains(&format!("<img src='{}' alt='#7'>", picture::inline(&png.unwrap()))));
    assert!(html.contains("Inside &lt;b&gt;&amp;&#39;") && !html.contains("<b>") && !html.contains("<script"));

    sandbox.kshot("inspect out --threads 1 --workers 2 --out again.html").succeeds();
    assert!(fs::read_to_string(sandbox.path("again.html")).unwrap() == html);
    assert_eq!(changes(&sandbox.kshot("inspect out --layer block4 --json").json()["inversion"]), inverted[9..]);
    sandbox.kshot("inspect out --layer conv2").exits(2, &["no layer \"conv2\"", "block1, block2, block3, block4"]);
    sandbox
        .kshot("run small.toml --set method.protonet={} --set train.updates=101 --set name=<b>&' --out out")
        .succeeds();
    assert!(!sandbox.path("out/inspect.html").exists(), "it is of another model");
}

#[test]
fn masks_and_steps_are_those_of_the_method() {
    let sandbox = Sandbox::default();
    let job = "--set method.mtnet={inner_steps=1,inner_rate=0.4,eval_steps=4} --set backbone.resnet12={filters=4,last_filters=16}";
    let result =
        sandbox.kshot(&format!("run small.toml {job} --set eval={{every=0,episodes=500}} --out out --json")).json();
    let figures = sandbox.kshot("inspect out --layer stage2 --json").json();
    let steps = figures["steps"].as_array().unwrap();
    assert_eq!(Vec::from_iter(steps.iter().map(|own| &own["steps"])), [0, 1, 2, 3, 4]);
    let [first, last, test] = [&steps[0], &steps[4], &result["test"]].map(|own| own["accuracy"].as_f64().unwrap());
    assert!((first - 1.0 / 3.0).abs() < 0.04 && (last - test).abs() < 1e-6 && last > first + 0.1, "{steps:?}");
    let masks = figures["masks"].as_array().unwrap();
    assert_eq!([&masks[0]["layer"], &masks[16]["layer"]], ["stage1.block1", "head"]);
    assert!(masks.iter().all(|layer| (1e-5..0.1).contains(&(layer["adapting"].as_f64().unwrap() - 0.5).abs())));
    assert!(changes(&figures["inversion"]).iter().all(|(before, after)| after < before));
}

#[test]
fn a_job_of_several_domains_maps_the_first() {
    let sandbox = Sandbox::default();
    let row =
        |row: usize| format!("{},{},{},{}\n", ["a", "b", "b"][row % 3], ["cat", "dog"][row % 2], row, row * row % 7);
    fs::write(sandbox.path("rows.csv"), format!("domain,label,x,y\n{}", String::from_iter((0..60).map(row)))).unwrap();
    fs::write(sandbox.path("job.toml"), "data.path = 'rows.csv'\nadapt.domains = ['a', 'b']").unwrap();
    sandbox.kshot("run job.toml --out out").succeeds();
    assert_eq!(sandbox.kshot("inspect out --json").json()["map"]["items"], 20);
    sandbox.kshot("inspect out --layer block1").exits(2, &["it has none"]);
}

#[test]
fn an_active_job_marks_its_picks_with_or_without_a_model() {
    let sandbox = Sandbox::default();
    sandbox.write_images();
    fs::create_dir(sandbox.path("pool")).unwrap();
    for at in 0..40 {
        fs::rename(
            sandbox.path(&format!("images/class{}/{}.png", at / 4, at % 4)),
            sandbox.path(&format!("pool/{at}<i>.png")),
        )
        .unwrap();
    }
    let active = "data = { path = 'pool', image_size = 16 }\nactive = { budget = 5, method.k_center = {} }\n";
    for (out, network) in [("pixels", ""), ("network", "backbone.conv4.filters = 8\ntrain.updates = 3")] {
        fs::write(sandbox.path("job.toml"), format!("{active}{network}")).unwrap();
        for round in 1..=2 {
            sandbox.kshot(&format!("run job.toml --out {out}")).succeeds();
            let path = sandbox.path(&format!("{out}/round-00{round}.csv"));
            let mut asked = Vec::from_iter(
                fs::read_to_string(&path).unwrap().lines().skip(1).map(|line| line.trim_end_matches(',').to_owned()),
            );
            let figures = sandbox.kshot(&format!("inspect {out} --json")).json();
            let mut picks: Vec<String> = serde_json::from_value(figures["map"]["picks"].clone()).unwrap();
            [&mut asked, &mut picks].into_iter().for_each(|names| names.sort());
            assert_eq!((&picks, page(&sandbox, out).matches("class='picked'").count()), (&asked, 5));
            assert_eq!(figures["filters"].is_object(), (out, round) == ("network", 2));
            assert!(!page(&sandbox, out).contains("<i>"));
            let answers = asked.iter().enumerate().map(|(at, name)| format!("{name},class{}\n", at % 2));
            fs::write(path, format!("input,label\n{}", String::from_iter(answers))).unwrap();
        }
    }
}
