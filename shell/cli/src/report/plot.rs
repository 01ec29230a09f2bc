//! A job's misses, as a bar for each process.

use pindown::Report;
use plotters::prelude::*;

use crate::text::{printable, shortened};

const COLOURS: [RGBColor; 7] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(120, 120, 120),
];
/// With more processes, a bar shows the worst of several.
const MOST_BARS: usize = 256;

pub(super) fn svg(reports: &[Report], sum: &Report) -> anyhow::Result<String> {
    let mut text = String::new();
    draw(reports, sum, &mut text)?;
    Ok(text)
}

fn draw(reports: &[Report], sum: &Report, text: &mut String) -> anyhow::Result<()> {
    let groups = reports.chunks(reports.len().div_ceil(MOST_BARS).max(1));
    let bars: Vec<_> = groups.filter_map(|group| group.iter().max_by_key(|it| it.misses)).collect();
    let mut causes: Vec<_> = sum.misses_by_cause.iter().filter(|(_, count)| **count != 0).collect();
    causes.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let total = |it: &Report| it.misses_by_cause.values().map(|&count| count as f64).sum::<f64>();
    let highest = bars.iter().map(|it| total(it)).fold(1.0, f64::max);
    let has_ranks = bars.iter().all(|it| it.rank.is_some());

    let area = SVGBackend::with_string(text, (860, 460)).into_drawing_area();
    area.fill(&WHITE)?;
    let rate =
        sum.hit_rate().map_or("no pins".into(), |rate| format!("{:.1}% of pins hit", 100.0 * rate));
    let below = area
        .margin(10, 0, 0, 0)
        .titled(&format!("Misses of each process: {rate}"), ("sans-serif", 20))?;
    let worst = sum
        .mappings
        .first()
        .map(|it| format!("Most are in {}", shortened(&printable(&it.name), 80)));
    let below = below.titled(&worst.unwrap_or_default(), ("sans-serif", 15))?;
    let (left, right) = below.split_horizontally(680);
    let mut chart = ChartBuilder::on(&left)
        .margin(15)
        .x_label_area_size(44)
        .y_label_area_size(84)
        .build_cartesian_2d(-0.5..bars.len() as f64 - 0.5, 0.0..highest * 1.05)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(1)
        .label_style(("sans-serif", 15))
        .x_labels(bars.len().min(if has_ranks { 16 } else { 8 }) + 1)
        .x_desc(if has_ranks { "rank" } else { "process id" })
        .y_desc("misses")
        .y_label_formatter(&|count| {
            if count.fract() == 0.0 { format!("{count}") } else { String::new() }
        })
        .x_label_formatter(&|place| match bars
            .get(place.round() as usize)
            .filter(|_| (place - place.round()).abs() < 0.01)
        {
            Some(report) => {
                report.rank.filter(|_| has_ranks).unwrap_or(report.pid.into()).to_string()
            }
            None => String::new(),
        })
        .draw()?;

    let mut heights = vec![0.0; bars.len()];
    for (row, ((cause, _), colour)) in
        (0..).zip(causes.into_iter().zip(COLOURS.into_iter().cycle()))
    {
        let parts =
            bars.iter().zip(&mut heights).zip(0..).filter_map(|((report, height), place)| {
                let count = *report.misses_by_cause.get(cause).filter(|&&count| count != 0)? as f64;
                let (place, bottom) =
                    (f64::from(place), std::mem::replace(height, *height + count));
                Some(Rectangle::new(
                    [(place - 0.4, bottom), (place + 0.4, bottom + count)],
                    colour.filled(),
                ))
            });
        chart.draw_series(parts)?;
        let top = 20 + 24 * row;
        right.draw(&Rectangle::new([(0, top), (14, top + 14)], colour.filled()))?;
        right.draw(&Text::new(shortened(&printable(cause), 20), (22, top), ("sans-serif", 17)))?;
    }
    Ok(area.present()?)
}
