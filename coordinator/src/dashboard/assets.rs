//! The files of `web/`, built into the program: as the dashboard, and as the one page that a finished job leaves.

use kshot_data::picture::escaped;
use kshot_jobs::inference::inspect::Section;
use kshot_proto::{
    document::to_json,
    v1::{EpisodePreview, GetCurvesResponse, Job},
};
use serde_json::json;

macro_rules! joined {
    ($($name:literal),*) => { concat!($(include_str!(concat!("../../web/", $name)), "\n"),*) };
}

/// The scripts that show a job, and then these.
macro_rules! scripts {
    ($($name:literal),*) => {
        joined!("uplot/uPlot.iife.min.js", "dom.js", "format.js", "chart.js", "curves.js", "panels.js", "job.js", $($name),*)
    };
}

pub const PAGE: &str = joined!("index.html");
pub const STYLE: &str = joined!("uplot/uPlot.min.css", "style.css");
pub const SCRIPT: &str = scripts!("api.js", "pages.js", "app.js");

/// It needs no other file and no network.
pub fn report(job: &Job, curves: &GetCurvesResponse, preview: Option<&EpisodePreview>) -> String {
    let data = json!({"job": to_json(job), "curves": to_json(curves), "preview": preview.map(to_json)});
    // No name can end the script or open a comment in it.
    let data = data.to_string().replace('<', "\\u003c");
    format!(include_str!("../../web/report.html"), style = STYLE, script = scripts!("report.js"), data = data)
}

/// It has no script, and needs no other file.
pub fn inspection_page(name: &str, sections: &[Section]) -> String {
    let sections: String = sections.iter().map(Section::html).collect();
    format!(
        include_str!("../../web/inspect.html"),
        style = joined!("style.css"),
        name = escaped(name),
        sections = sections
    )
}
