# frozen_string_literal: true

require "monitor"

class Stress
  errands nap: 100, lock: 100, signal: 100, enumerate: 100, defer: 100, compute: 20, hand_over: 50, signal_self: 1
  outings pass_on_a_lock: 20
  contests push: 100, pop: 100, await: 100, nest: 100
  attacks cancel: 100

  setup do
    @queue = Thread::SizedQueue.new(4)
    @mutex = Thread::Mutex.new
    @monitor = Monitor.new
    @condition = @monitor.new_cond
    trap(:USR1) { @signalled = true }
  end

  audit do
    book :received, @queue.pop until @queue.empty?
    check balanced?(:sent, :received), "items were lost or doubled"
    check !@mutex.locked? && !@monitor.mon_locked? && @queue.num_waiting.zero?, "a lock or queue is still in use"
  end

  private

  def nap
    due = now + (time = pick([0, moment]))
    sleep time
    check now >= due - 1e-6, "a sleep ended early"
  end

  def push(timeout = pick([nil, moment]))
    item = @random.rand(1..1_000_000)
    book :sent, item if @queue.push(item, timeout:)
  end

  def pop(timeout = pick([nil, moment]))
    item = @queue.pop(timeout:)
    book :received, item if item
  end

  def lock
    @mutex.synchronize do
      @holder = Fiber.current
      nap
    ensure
      check @holder == Fiber.current, "two fibers hold one lock"
    end
  end

  def signal = @monitor.synchronize { @condition.send(pick(%i[signal broadcast])) && nap }

  def await
    @monitor.synchronize do
      @condition.wait(pick([nil, moment]))
    ensure
      check @monitor.mon_owned?, "a wait came back without its lock"
    end
  end

  def hand_over
    mutex = Thread::Mutex.new
    condition = Thread::ConditionVariable.new
    ready = false
    elsewhere { mutex.synchronize { (ready = nap) && condition.signal } }
    mutex.synchronize { condition.wait(mutex) until ready }
  end

  # The first in line is woken and then killed. The second must still get its turn.
  def pass_on_a_lock
    mutex = Thread::Mutex.new
    first, second = mutex.synchronize { Array.new(2) { Fiber.schedule { at_waits { mutex.synchronize { nap } } } } }
    first.kill
    second.join
  end

  def nest
    child = Fiber.schedule { shielded { run_nested } }
    toss ? child.kill : child.join
  end

  def run_nested
    at_waits { step(pick(@harmless)) } unless @harmless.empty?
  rescue *INTERRUPTS
    nil
  ensure
    absorbing { exposed { Thread.pass } }
  end

  # With a time slice, an interrupt may come anywhere in this.
  def compute
    count = @random.rand(10_000)
    check exposed { count.times.inject(0) { |sum, number| sum + number } } == count * (count - 1) / 2, "a sum went wrong"
  end

  def enumerate = check(Enumerator.new { |out| nap && (out << :value) }.next == :value, "an enumerator lost its value")
  def defer = shielded { nap }
  def cancel = pick(@workers).raise(Cancelled)
  def signal_self = Process.kill(:USR1, Process.pid)
end
