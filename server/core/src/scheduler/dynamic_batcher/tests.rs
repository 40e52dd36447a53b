//! Tests of the whole dynamic batcher, with real threads and fake instances.

use std::{
    sync::mpsc::{self, Receiver, Sender},
    task::{Context, Waker},
    thread,
    time::Duration,
};

use despina_tensor::{Error, ErrorKind};

use super::{state::MAX_HELD_BATCHES, *};
use crate::{
    Model,
    scheduler::{ExecutionCost, Instance},
    testing::{self, answer, request, response},
};

/// An execution that stays blocked until this value is dropped.
struct BlockedRun {
    /// The first byte of each request in the batch.
    values: Vec<u8>,
    _unblock_on_drop: Sender<()>,
}

/// An instance that echoes its input once the test lets it. A value of 255 makes it panic.
struct BlockingEcho(Sender<BlockedRun>);

impl Instance for BlockingEcho {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> ExecutionCost {
        let values: Vec<u8> =
            jobs.iter().map(|job| job.request.inputs[0].tensor.buffer().to_bytes()[0]).collect();
        assert!(!values.contains(&255));
        let (_unblock_on_drop, unblocked) = mpsc::channel();
        let _ = self.0.send(BlockedRun { values: values.clone(), _unblock_on_drop });
        let _ = unblocked.recv();
        for (job, value) in jobs.drain(..).zip(values) {
            job.reply.finish(Ok(Some(response(&[value]))));
        }
        ExecutionCost::Unknown
    }
}

/// Returns a model with `count` blocking instances, and a receiver of their executions.
fn blocking_model(batching: &str, count: usize) -> (Model, Receiver<BlockedRun>) {
    let (sender, runs) = mpsc::channel();
    let instances = (0..count).map(|_| Box::new(BlockingEcho(sender.clone())) as _).collect();
    let config = format!("max_batch_size: 4 dynamic_batching {{ {batching} }}");
    (testing::model(&config, instances), runs)
}

#[test]
fn a_cancelled_request_leaves_the_queue_and_is_never_run() {
    let (model, runs) = blocking_model("default_queue_policy { max_queue_size: 2 }", 1);
    let _first = model.submit(request(&[1]));
    let busy = runs.recv().unwrap();
    let leaves = model.submit(request(&[2]));
    let _stays = model.submit(request(&[3]));
    assert_eq!(answer(model.submit(request(&[4]))).unwrap_err().kind(), ErrorKind::Unavailable);
    drop(leaves);
    let _next = model.submit(request(&[5]));
    drop(busy);
    assert_eq!(runs.recv().unwrap().values, [3, 5]);
}

#[test]
fn a_timeout_fires_while_the_instance_is_busy() {
    let (model, runs) = blocking_model("default_queue_policy { allow_timeout_override: true }", 1);
    let _first = model.submit(request(&[1]));
    let _busy = runs.recv().unwrap();
    let with_timeout = crate::Request { timeout: Some(Duration::from_millis(1)), ..request(&[2]) };
    assert!(answer(model.submit(with_timeout)).unwrap_err().message().contains("timeout"));
}

#[test]
fn a_dropped_model_finishes_its_queue_and_then_frees_its_instances() {
    let (model, runs) = blocking_model("max_queue_delay_microseconds: 3600000000", 2);
    let responses = model.submit(request(&[7]));
    drop(model);
    assert_eq!(runs.iter().count(), 1);
    assert_eq!(answer(responses).unwrap(), [7]);
}

#[test]
fn a_panic_fails_its_own_batch_alone() {
    let (model, runs) = blocking_model("", 1);
    drop(runs);
    assert_eq!(answer(model.submit(request(&[255]))).unwrap_err().kind(), ErrorKind::Internal);
    assert_eq!(answer(model.submit(request(&[1]))).unwrap(), [1]);
}

#[test]
fn preserve_ordering_holds_a_response_until_earlier_ones_have_left() {
    let (model, runs) = blocking_model("preserve_ordering: true", 2);
    let first = model.submit(request(&[1]));
    let slow = runs.recv().unwrap();
    let mut second = model.submit(request(&[2]));
    drop(runs.recv().unwrap());
    // The third can only start once the second has finished.
    let _third = model.submit(request(&[3]));
    let _running = runs.recv().unwrap();
    assert!(second.poll_event(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(slow);
    assert_eq!(answer(first).unwrap(), [1]);
    assert_eq!(answer(second).unwrap(), [2]);
}

// Exceeds the limit "Finished batches held by `preserve_ordering`".
#[test]
fn instances_wait_once_too_many_finished_batches_are_held() {
    let timeouts = "default_queue_policy { allow_timeout_override: true }";
    let (model, runs) = blocking_model(&format!("preserve_ordering: true {timeouts}"), 2);
    let _first = model.submit(request(&[1]));
    let slow = runs.recv().unwrap();
    let mut held = Vec::new();
    for _ in 0..MAX_HELD_BATCHES {
        held.push(model.submit(request(&[2])));
        drop(runs.recv().unwrap());
    }
    let with_timeout =
        crate::Request { timeout: Some(Duration::from_millis(100)), ..request(&[3]) };
    assert!(answer(model.submit(with_timeout)).unwrap_err().message().contains("timeout"));
    let _next = model.submit(request(&[4]));
    drop(slow);
    assert_eq!(runs.recv().unwrap().values, [4]);
}

#[test]
fn a_request_runs_on_its_callers_thread_only_once_it_is_known_to_be_quick() {
    /// Answers 1 if it runs on the caller's thread, and otherwise 0.
    struct ThreadProbe {
        cost: ExecutionCost,
        caller: thread::ThreadId,
    }
    impl Instance for ThreadProbe {
        fn execute(&mut self, jobs: &mut Vec<Job>) -> ExecutionCost {
            let on_caller = u8::from(thread::current().id() == self.caller);
            jobs.remove(0).reply.finish(Ok(Some(response(&[on_caller]))));
            self.cost
        }
    }
    for (cost, learns) in
        [(ExecutionCost::FollowsShapes(Duration::ZERO), true), (ExecutionCost::Unknown, false)]
    {
        let model = testing::model(
            "max_batch_size: 1",
            vec![Box::new(ThreadProbe { cost, caller: thread::current().id() })],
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
fn concurrent_requests_move_to_single_threaded_instances_and_a_lone_request_comes_back() {
    /// Answers with its label, which is 1 for a single-threaded instance and otherwise 0.
    struct LabelledInstance(u8);
    impl Instance for LabelledInstance {
        fn execute(&mut self, jobs: &mut Vec<Job>) -> ExecutionCost {
            thread::sleep(Duration::from_millis(1));
            jobs.remove(0).reply.finish(Ok(Some(response(&[self.0]))));
            ExecutionCost::Unknown
        }
    }
    for can_load in [true, false] {
        // The channel stays open until `load` is called.
        let (sender, load_called) = mpsc::channel::<()>();
        let load = Box::new(move || {
            drop(sender);
            let instances = (0..3).map(|_| Box::new(LabelledInstance(1)) as _).collect();
            if can_load { Ok(instances) } else { Err(Error::internal("no")) }
        });
        let auto_tune =
            AutoTune { batches: false, narrow: Some(SingleThreadInstances { count: 3, load }) };
        let configured = Box::new(LabelledInstance(0));
        let model = testing::tuned_model("max_batch_size: 1", vec![configured], auto_tune);
        // Submits this many requests at once, and counts those that a single-threaded instance
        // answers.
        let count_single_threaded = |concurrency| -> usize {
            let pending: Vec<_> = (0..concurrency).map(|_| model.submit(request(&[0]))).collect();
            pending.into_iter().map(|responses| usize::from(answer(responses).unwrap()[0])).sum()
        };
        for _ in 0..20 {
            assert_eq!(count_single_threaded(1), 0);
        }
        assert_eq!(load_called.try_recv(), Err(mpsc::TryRecvError::Empty));
        assert_eq!((0..4).any(|_| count_single_threaded(90) > 0), can_load);
        for _ in 0..10 {
            count_single_threaded(1);
        }
        assert_eq!(count_single_threaded(1), 0);
    }
}
