//! Launches the jobs of one kernel: one by one, or from a table.

use std::collections::HashMap;

use anyhow::Result;
use smallvec::SmallVec;

use super::job::Job;
use super::params::{self, Argument, BatchParams, MAX_COUNT};
use super::plan::Loops;
use super::{Launch, Options, Queue};

/// A table costs an upload, so fewer jobs than this are launched one by one.
const FEWEST_IN_TABLE: usize = 3;
/// This limit keeps a direct kernel's numbers within 32 bits. It is far more blocks than a GPU runs
/// at once.
const MOST_BLOCKS: usize = 1 << 20;
/// This many bytes must be under way at once to fill a bus, with room to spare.
const BUS_BYTES: usize = 512 << 10;
const MOST_BLOCKS_ON_BUS: usize = 128;

pub fn queue(mut jobs: &[Job], options: &Options, queue: &mut dyn Queue) -> Result<()> {
    while let [job, ..] = jobs {
        let mut tasks = 0;
        let fits = |job: &&Job| {
            tasks += job.tasks();
            tasks <= MAX_COUNT
        };
        let count = jobs.iter().take_while(fits).count();
        let (taken, rest);
        match job.kernel().batch {
            Some(kernel) if count >= FEWEST_IN_TABLE => {
                (taken, rest) = jobs.split_at(count);
                let (table, tasks) = table(taken);
                let jobs = queue.upload(&table)? as u64;
                let argument = BatchParams { jobs, count: count as u32, tasks };
                queue.launch(launch(kernel, taken, options, argument.as_bytes()))?;
            }
            _ => {
                (taken, rest) = jobs.split_at(1);
                let mut argument = SmallVec::<[u8; 4096]>::from_slice(job.slices.as_bytes());
                argument.extend_from_slice(job.part().loops.as_bytes());
                argument
                    .extend_from_slice(job.conversion.as_deref().map_or(&[], Argument::as_bytes));
                queue.launch(launch(job.kernel().single, taken, options, &argument))?;
            }
        }
        jobs = rest;
    }
    Ok(())
}

fn launch<'a>(
    kernel: &'static str,
    jobs: &[Job],
    options: &Options,
    argument: &'a [u8],
) -> Launch<'a> {
    let tasks: usize = jobs.iter().map(Job::tasks).sum();
    let most = if options.crosses_bus {
        let task_bytes = jobs.iter().map(Job::nbytes).sum::<f32>() / tasks as f32;
        ((BUS_BYTES as f32 / task_bytes).ceil() as usize).min(MOST_BLOCKS_ON_BUS)
    } else {
        MOST_BLOCKS
    };
    Launch { kernel, blocks: tasks.min(most) as u32, tasks: tasks as u32, argument }
}

/// Builds the table, which lists the jobs and then each of their plans once. Also returns the
/// number of tasks.
fn table(jobs: &[Job]) -> (Vec<u8>, u32) {
    let head_bytes = jobs.len() * size_of::<params::Job>();
    let (mut table, mut plans) = (Vec::with_capacity(head_bytes), Vec::new());
    let (mut places, mut end) = (HashMap::new(), 0);
    for job in jobs {
        let loops = &job.part().loops;
        let plan = *places.entry(std::ptr::from_ref(loops)).or_insert_with(|| {
            let place = head_bytes + plans.len();
            plans.extend_from_slice(match loops {
                Loops::Direct(words) => &words.as_bytes()[..words.used_bytes()],
                Loops::Tiled(plan) => plan.as_bytes(),
            });
            place as u64
        });
        let begin = end;
        end += job.tasks() as u32;
        table.extend_from_slice(params::Job { slices: job.slices, plan, begin, end }.as_bytes());
    }
    table.append(&mut plans);
    (table, end)
}
