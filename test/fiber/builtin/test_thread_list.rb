# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerThreadList < BuiltinSchedulerTest
  def test_a_fiber_is_listed_while_it_lives
    assert_like_threads([true, true, false]) do
      gate = Thread::Queue.new
      thread = nil
      start { (thread = Thread.current) && gate.pop }
      listed = [Thread.list, Thread.new { Thread.list }.value].map { |list| list.count(thread) == 1 }
      gate.close
      thread.join
      listed << Thread.list.include?(thread)
    end
  end

  def test_a_dump_shows_a_fiber_that_never_asked_for_its_thread
    assert_like_threads(1) do
      gate = Thread::Queue.new
      strand = start { stuck(gate) }
      Thread.new { Thread.list.count { |thread| thread.backtrace&.any?(/#stuck/) } }.value.tap { gate.close && strand.value }
    end
  end

  def test_a_group_lists_its_own
    assert_like_threads([3, 2, false]) do
      gate = Thread::Queue.new
      outsider = start { gate.pop }
      group = ThreadGroup.new.add(Thread.current)
      strands = Array.new(2) { start { gate.pop } }
      before = group.list.size
      ThreadGroup.new.add((group.list - [Thread.current]).first)
      [before, group.list.size, ThreadGroup::Default.list.include?(Thread.current)].tap { gate.close && [outsider, *strands].each(&:value) }
    end
  end

  def test_no_thread_is_made_before_the_call
    assert_program(<<~RUBY, %w[1 101])
      100.times { Fiber.schedule { sleep } }
      p ObjectSpace.each_object(Thread).count, Thread.list.size
      exit!(true)
    RUBY
  end

  def test_joining_and_killing_all_others
    assert_program(<<~RUBY, %w[finished joined ensured 1])
      Fiber.schedule { sleep 0.01; puts :finished }
      (Thread.list - [Thread.current]).each(&:join)
      puts :joined
      Fiber.schedule { begin; sleep; ensure; puts :ensured; end }
      (Thread.list - [Thread.current]).each(&:kill).each(&:join)
      p Thread.list.size
    RUBY
  end

  def test_real_threads_come_first
    needs_method Thread, :native_thread_id
    assert_program(<<~RUBY, %w[true])
      Fiber.schedule { sleep 0.01 }
      other = Thread.new { sleep }
      Thread.pass until other.stop?
      p Thread.list.uniq(&:native_thread_id) == [Thread.main, other]
    RUBY
  end

  def test_a_profiler_that_walks_the_list_sees_each_stack_once
    assert_program(<<~RUBY, ['[["joining"], ["holding"], ["parked"]]'])
      require "-test-/builtin_scheduler"
      def parked(gate) = gate.pop
      def holding(ready, gate) = Fiber.blocking { ready.close && gate.pop }
      def joining(fibers, go) = go.close && fibers.each(&:join)
      go, ready, gate = Array.new(3) { Queue.new }
      Thread.new do
        ready.pop
        p (Thread.list - [Thread.current]).map { Bug::Scheduler.profile(_1) & %w[parked holding joining] }
        gate.close
      end
      joining([Fiber.schedule { go.pop; holding(ready, gate) }, Fiber.schedule { parked(gate) }], go)
    RUBY
  end

  private

  def stuck(gate) = gate.pop
end
