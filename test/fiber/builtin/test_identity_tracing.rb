# frozen_string_literal: true

require_relative "identity_helper"

# Trace points, event hooks and profilers that are given a scheduled fiber's Thread.
class TestBuiltinSchedulerIdentityTracing < IdentityTest
  def by_target = nil
  def by_bystander = nil

  # The block is given a thread, and a call that lets it and a bystander go on. It returns the methods that it saw called.
  def traced_calls
    gate = Thread::Queue.new
    threads = [launch { gate.pop || by_target }, launch { gate.pop || by_bystander }]
    yield(threads.first, proc { gate.close && threads.each(&:join) && by_bystander }) & %i[by_target by_bystander]
  ensure
    gate.close
  end

  def test_trace_point_with_a_target_thread
    assert_like_threads([:by_target]) do
      traced_calls { |thread, go| [].tap { |seen| TracePoint.new(:call) { |point| seen << point.method_id }.enable(target_thread: thread, &go) } }
    end
  end

  def test_trace_point_with_a_block_sees_its_own_task
    assert_like_threads([:by_target]) do
      seen = []
      gate = Thread::Queue.new
      other = start { gate.pop || by_bystander }
      TracePoint.new(:call) { |point| seen << point.method_id }.enable { (gate.close && other.value) || by_target }
      seen & %i[by_target by_bystander]
    end
  end

  def test_a_trace_point_outlives_its_target
    assert_program_like_threads(<<~RUBY, %w[0 false])
      count = 0
      point = TracePoint.new(:c_call) { count += 1 }
      start { point.enable(target_thread: Thread.current) }.value
      sleep 0.01
      count = 0
      3.times { GC.start; start { Thread.current; rand }.value }
      point.disable
      p count, point.enabled?
    RUBY
  end

  def test_an_extensions_event_hook
    assert_like_threads([:by_target]) { traced_calls { |thread, go| Bug::Scheduler.calls_of(thread, &go) } }
  end

  %i[set_trace_func add_trace_func].each do |name|
    define_method("test_#{name}") do
      assert_like_threads_or_refused([:by_target]) do
        traced_calls do |thread, go|
          seen = []
          thread.send(name, proc { |*event| seen << event[3] })
          go.call
          thread.set_trace_func(nil)
          seen
        end
      end
    end
  end

  def test_a_profiler_sees_the_frames_of_the_task
    assert_frames([%w[pop parked], %w[pop parked], "profile", "profile"]) do
      with_parked do |thread|
        [Bug::Scheduler.profile(thread).first(2), elsewhere { Bug::Scheduler.profile(thread).first(2) },
         Bug::Scheduler.profile(Thread.current).first, Bug::Scheduler.profile(nil).first]
      end
    end
    assert_in_fibers([]) { Bug::Scheduler.profile(launch { nil }.join) }
  end

  def test_a_profiler_keeps_data_with_each_task
    assert_like_threads([[0, 1], [0, 2]]) do
      [1, 2].map { |number| start { [Bug::Scheduler.swap_specific(Thread.current, number), sleep(0.001) && Bug::Scheduler.swap_specific(Thread.current, 0)] } }
            .map(&:value)
    end
  end
end
