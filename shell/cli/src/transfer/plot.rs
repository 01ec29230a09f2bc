//! The result, as a chart.

use plotters::prelude::*;

use super::report::{Mode, Report};
use crate::size;

const COLOURS: [RGBColor; 4] =
    [RGBColor(213, 94, 0), RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

pub(super) fn svg(report: &Report) -> anyhow::Result<String> {
    let mut sizes: Vec<_> = report.rows.iter().map(|row| row.size).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let fastest = report.rows.iter().map(|row| row.bytes_per_second / 1e6).fold(0.0, f64::max);

    let mut text = String::new();
    let area = SVGBackend::with_string(&mut text, (720, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(&report.path, ("sans-serif", 20))
        .margin(20)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d((0..sizes.len().max(2) - 1).into_segmented(), 0.0..fastest * 1.1)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(1)
        .label_style(("sans-serif", 15))
        .x_desc("message size")
        .y_desc("MB/s")
        .x_label_formatter(&|place| match place {
            SegmentValue::CenterOf(index) => {
                sizes.get(*index).copied().map(size::format).unwrap_or_default()
            }
            _ => String::new(),
        })
        .draw()?;

    for (mode, colour) in Mode::ALL.into_iter().zip(COLOURS) {
        let points = sizes.iter().enumerate().filter_map(|(index, &size)| {
            let row = report.rows.iter().find(|row| row.mode == mode && row.size == size)?;
            Some((SegmentValue::CenterOf(index), row.bytes_per_second / 1e6))
        });
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(4))?
            .label(mode.name())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(text)
}
