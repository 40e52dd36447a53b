use std::{
    sync::mpsc::{self, Receiver, Sender},
    task::Context,
    thread,
};

use despina_tensor::ErrorKind;

use super::*;
use crate::{
    Model,
    testing::{self, answer, request, response},
};

/// An execution that lasts until it is dropped.
struct Running {
    values: Vec<u8>,
    _gate: Sender<()>,
}

/// Echoes X, after the test lets it. A value of 255 makes it panic.
struct Gated(Sender<Running>);

impl Instance for Gated {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
        let values: Vec<u8> =
            jobs.iter().map(|job| job.request.inputs[0].tensor.buffer().to_bytes()[0]).collect();
        assert!(!values.contains(&255));
        let (_gate, opened) = mpsc::channel();
        let _ = self.0.send(Running { values: values.clone(), _gate });
        let _ = opened.recv();
        for (job, value) in jobs.drain(..).zip(values) {
            job.reply.finish(Ok(Some(response(&[value]))));
        }
        Cost::Unknown
    }
}

fn gated(batching: &str, count: usize) -> (Model, Receiver<Running>) {
    let (sender, runs) = mpsc::channel();
    let instances = (0..count).map(|_| Box::new(Gated(sender.clone())) as _).collect();
    (
        testing::model(&format!("max_batch_size: 4 dynamic_batching {{ {batching} }}"), instances),
        runs,
    )
}

#[test]
fn a_caller_that_leaves_frees_its_place_and_is_never_run() {
    let (model, runs) = gated("default_queue_policy { max_queue_size: 2 }", 1);
    let _first = model.submit(request(&[1]));
    let busy = runs.recv().unwrap();
    let (leaves, _stays) = (model.submit(request(&[2])), model.submit(request(&[3])));
    assert_eq!(answer(model.submit(request(&[4]))).unwrap_err().kind(), ErrorKind::Unavailable);
    drop(leaves);
    let _next = model.submit(request(&[5]));
    drop(busy);
    assert_eq!(runs.recv().unwrap().values, [3, 5]);
}

#[test]
fn a_timeout_fires_while_the_instance_is_busy() {
    let (model, runs) = gated("default_queue_policy { allow_timeout_override: true }", 1);
    let _first = model.submit(request(&[1]));
    let _busy = runs.recv().unwrap();
    let hurried = crate::Request { timeout: Some(Duration::from_millis(1)), ..request(&[2]) };
    assert!(answer(model.submit(hurried)).unwrap_err().message().contains("timeout"));
}

#[test]
fn a_dropped_model_finishes_its_queue_and_then_frees_its_instances() {
    let (model, runs) = gated("max_queue_delay_microseconds: 3600000000", 2);
    let responses = model.submit(request(&[7]));
    drop(model);
    assert_eq!(runs.iter().count(), 1);
    assert_eq!(answer(responses).unwrap(), [7]);
}

#[test]
fn a_panic_fails_its_own_batch_alone() {
    let (model, runs) = gated("", 1);
    drop(runs);
    assert_eq!(answer(model.submit(request(&[255]))).unwrap_err().kind(), ErrorKind::Internal);
    assert_eq!(answer(model.submit(request(&[1]))).unwrap(), [1]);
}

#[test]
fn preserve_ordering_holds_a_response_until_earlier_ones_have_left() {
    let (model, runs) = gated("preserve_ordering: true", 2);
    let first = model.submit(request(&[1]));
    let slow = runs.recv().unwrap();
    let mut second = model.submit(request(&[2]));
    drop(runs.recv().unwrap());
    // The third can only start once the second has finished.
    let _third = model.submit(request(&[3]));
    let _running = runs.recv().unwrap();
    assert!(second.poll_event(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(slow);
    assert_eq!((answer(first).unwrap(), answer(second).unwrap()), (vec![1], vec![2]));
}

// Exceeds the limit "Finished batches held by `preserve_ordering`".
#[test]
fn instances_wait_once_too_many_finished_batches_are_held() {
    let timeouts = "default_queue_policy { allow_timeout_override: true }";
    let (model, runs) = gated(&format!("preserve_ordering: true {timeouts}"), 2);
    let _first = model.submit(request(&[1]));
    let slow = runs.recv().unwrap();
    let mut held = Vec::new();
    for _ in 0..MAX_HELD_BATCHES {
        held.push(model.submit(request(&[2])));
        drop(runs.recv().unwrap());
    }
    let hurried = crate::Request { timeout: Some(Duration::from_millis(100)), ..request(&[3]) };
    assert!(answer(model.submit(hurried)).unwrap_err().message().contains("timeout"));
    let _next = model.submit(request(&[4]));
    drop(slow);
    assert_eq!(runs.recv().unwrap().values, [4]);
}

#[test]
fn a_request_runs_on_its_callers_thread_only_once_it_is_known_to_be_quick() {
    struct Witness(Cost, thread::ThreadId);
    impl Instance for Witness {
        fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
            let on_caller = u8::from(thread::current().id() == self.1);
            jobs.remove(0).reply.finish(Ok(Some(response(&[on_caller]))));
            self.0
        }
    }
    for (cost, learns) in [(Cost::FollowsShapes(Duration::ZERO), true), (Cost::Unknown, false)] {
        let model = testing::model(
            "max_batch_size: 1",
            vec![Box::new(Witness(cost, thread::current().id()))],
        );
        let on_caller = |values: &[u8]| {
            thread::sleep(Duration::from_millis(1));
            answer(model.submit(request(values))).unwrap() == [1]
        };
        assert!(!on_caller(&[0]));
        assert_eq!((0..200).any(|_| on_caller(&[0])), learns);
        assert!(!on_caller(&[0, 0]));
    }
}

#[test]
fn a_crowd_moves_to_narrow_instances_and_a_lone_request_comes_back() {
    struct Marked(u8);
    impl Instance for Marked {
        fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
            thread::sleep(Duration::from_millis(1));
            jobs.remove(0).reply.finish(Ok(Some(response(&[self.0]))));
            Cost::Unknown
        }
    }
    for can_load in [true, false] {
        let (held, freed) = mpsc::channel::<()>();
        let load = Box::new(move || {
            drop(held);
            let instances = (0..3).map(|_| Box::new(Marked(1)) as _).collect();
            if can_load { Ok(instances) } else { Err(Error::internal("no")) }
        });
        let latitude = Latitude { batches: false, narrow: Some(Narrow { count: 3, load }) };
        let model = testing::tuned_model("max_batch_size: 1", vec![Box::new(Marked(0))], latitude);
        let narrow_of = |count| {
            let all = Vec::from_iter((0..count).map(|_| model.submit(request(&[0]))));
            all.into_iter().map(|it| usize::from(answer(it).unwrap()[0])).sum::<usize>()
        };
        assert_eq!((0..20).map(|_| narrow_of(1)).sum::<usize>(), 0);
        assert_eq!(freed.try_recv(), Err(mpsc::TryRecvError::Empty));
        assert_eq!((0..4).any(|_| narrow_of(90) > 0), can_load);
        (0..10).for_each(|_| _ = narrow_of(1));
        assert_eq!(narrow_of(1), 0);
    }
}
