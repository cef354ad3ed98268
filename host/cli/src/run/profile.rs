//! `--profile`: where a run's time goes, by op and by route.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use plugbay::{Array, Device, Plan, Result, Route, escape, probe};
use serde_json::{Value, json};

use crate::placement::column_width;

/// How many runs are timed, unless the user says.
pub const RUNS: usize = 5;

/// Sums over the runs.
#[derive(Clone, Copy, Default)]
struct Cost {
    launches: usize,
    time: Duration,
}

#[derive(Default)]
pub struct Profile {
    runs: usize,
    ops: BTreeMap<(String, Route), Cost>,
    transfers: Duration,
    latency: Duration,
    total: Duration,
}

impl Profile {
    /// Times runs of a shape that has been run once.
    pub fn take(
        plan: &Plan,
        device: &Device,
        inputs: &[(String, Array)],
        runs: usize,
    ) -> Result<Self> {
        let upload = || {
            let tensors =
                inputs.iter().map(|(name, array)| Ok((name.as_str(), device.upload(array)?)));
            let tensors = tensors.collect::<Result<Vec<_>>>()?;
            device.synchronize().map(|()| tensors)
        };
        // This one makes the schedule, which later runs do not pay for.
        probe::profile(plan, &upload()?)?;
        let (mut sums, nodes) = (Self { runs, ..Self::default() }, plan.nodes());
        for _ in 0..runs {
            let start = Instant::now();
            let tensors = upload()?;
            let uploading = start.elapsed();
            let run = probe::profile(plan, &tensors)?;
            let start = Instant::now();
            run.outputs.iter().try_for_each(|output| output.to_array().map(drop))?;
            let ends = uploading + start.elapsed();
            sums.transfers += run.transfers + ends;
            sums.latency += run.latency;
            sums.total += run.total + ends;
            for probe::Launch { node: origin, name: kernel, is_part, time } in run.launches {
                // A part or a fused kernel does the work of several nodes, so it goes by its own name.
                let key = match nodes.get(origin) {
                    _ if is_part => (kernel, Route::Compiled),
                    // The node is partly compiled, and this is one of its other pieces.
                    Some(node) if node.route == Route::Compiled => (kernel, Route::Decomposed),
                    Some(node) if node.route != Route::Fused => (node.op.clone(), node.route),
                    Some(_) => (kernel, Route::Fused),
                    // A cast that `--precision` has added stands for no node.
                    None => (kernel, Route::Kernel),
                };
                let cost = sums.ops.entry(key).or_default();
                (cost.launches, cost.time) = (cost.launches + 1, cost.time + time);
            }
        }
        Ok(sums)
    }

    fn milliseconds(&self, time: Duration) -> f64 {
        time.as_secs_f64() * 1e3 / self.runs as f64
    }

    fn launches(&self, cost: Cost) -> usize {
        cost.launches.div_ceil(self.runs)
    }

    fn host(&self) -> Duration {
        let kernels: Duration = self.ops.values().map(|cost| cost.time).sum();
        self.total.saturating_sub(kernels + self.transfers + self.latency)
    }

    fn by_op(&self) -> Vec<((&str, Route), Cost)> {
        slowest_first(self.ops.iter().map(|((op, route), &cost)| ((op.as_str(), *route), cost)))
    }

    fn by_route(&self) -> Vec<(Route, Cost)> {
        let mut routes = BTreeMap::<_, Cost>::new();
        for ((_, route), own) in &self.ops {
            let sum = routes.entry(*route).or_default();
            (sum.launches, sum.time) = (sum.launches + own.launches, sum.time + own.time);
        }
        slowest_first(routes)
    }

    pub fn to_json(&self) -> Value {
        let entry = |route: Route, cost: Cost| {
            let (launches, ms) = (self.launches(cost), self.milliseconds(cost.time));
            json!({ "route": route.to_string(), "launches": launches, "ms": ms })
        };
        let op = |((op, route), cost): ((&str, _), _)| {
            let mut entry = entry(route, cost);
            entry["op"] = op.into();
            entry
        };
        json!({
            "runs": self.runs,
            "ops": Vec::from_iter(self.by_op().into_iter().map(op)),
            "routes": Vec::from_iter(self.by_route().into_iter().map(|(route, cost)| entry(route, cost))),
            "transfers_ms": self.milliseconds(self.transfers),
            "latency_ms": self.milliseconds(self.latency),
            "host_ms": self.milliseconds(self.host()),
            "total_ms": self.milliseconds(self.total),
        })
    }

    pub fn print(&self, out: &mut impl Write, device: &str) -> io::Result<()> {
        let ops = self.by_op();
        let names: Vec<_> = ops.iter().map(|((op, _), _)| escape::name(op)).collect();
        let width = column_width(names.iter()).max(12);
        let row = |first: &str, second: &str, launches: &str, time: Duration| {
            let ms = self.milliseconds(time);
            let share =
                100.0 * time.as_secs_f64() / self.total.as_secs_f64().max(f64::MIN_POSITIVE);
            format!("  {first:width$}  {second:10}  {launches:>8}  {ms:>10.3}  {share:>5.1}%")
        };
        let head = |first: &str, second: &str| {
            format!(
                "  {first:width$}  {second:10}  {:>8}  {:>10}  {:>6}",
                "launches", "ms", "share"
            )
        };
        writeln!(out, "Time on {device}, waiting for each op (mean of {}):", self.runs)?;
        writeln!(out, "{}", head("op", "route"))?;
        for (name, ((_, route), cost)) in names.iter().zip(&ops) {
            let launches = self.launches(*cost).to_string();
            writeln!(out, "{}", row(name, &route.to_string(), &launches, cost.time))?;
        }
        writeln!(out, "\n{}", head("route", ""))?;
        for (route, cost) in self.by_route() {
            let launches = self.launches(cost).to_string();
            writeln!(out, "{}", row(&route.to_string(), "", &launches, cost.time))?;
        }
        writeln!(out, "{}", row("transfers", "", "", self.transfers))?;
        if !self.latency.is_zero() {
            writeln!(out, "{}", row("latency", "", "", self.latency))?;
        }
        writeln!(out, "{}", row("host's own", "", "", self.host()))?;
        writeln!(out, "{}", row("total", "", "", self.total))
    }
}

fn slowest_first<K>(rows: impl IntoIterator<Item = (K, Cost)>) -> Vec<(K, Cost)> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|(_, cost)| std::cmp::Reverse(cost.time));
    rows
}
