# frozen_string_literal: true

require "async"
require "socket"
require_relative "helper"

# The async gem runs its own scheduler, on a thread beside the built-in one.
class TestAsync < LibraryTest
  test "tasks and fibers talk over sockets" do
    ours, theirs = Array.new(10) { UNIXSocket.pair.each { |socket| release(socket) } }.transpose
    thread = async do |task|
      # No task answers before all have read.
      lines = theirs.map { |socket| task.async { socket.gets } }.map(&:wait)
      theirs.zip(lines) { |socket, line| socket.write(line.upcase) }
      Fiber.scheduler
    end
    replies = fibers(10) { |index| ours[index].write("ping #{index}\n") && ours[index].gets }
    assert_equal Array.new(10) { |index| "PING #{index}\n" }, replies.map(&:value)
    assert_kind_of Async::Scheduler, thread.value
    assert_instance_of Fiber::BuiltinScheduler, Fiber.scheduler
  end

  test "queues wake each scheduler from the other" do
    there, back = Array.new(2) { Thread::SizedQueue.new(1) }
    thread = async { 1000.times { back << (there.pop * 2) } }
    Fiber.schedule { 1000.times { |number| there << number } }
    assert_equal (0...2000).step(2).to_a, Array.new(1000) { back.pop }
    thread.join
  end

  test "a mutex excludes both kinds of fiber" do
    mutex = Mutex.new
    count = 0
    work = proc { 50.times { mutex.synchronize { count = count.tap { sleep 0.0001 } + 1 } } }
    [async { |task| Array.new(4) { task.async(&work) }.each(&:wait) }, *fibers(4, &work)].each(&:join)
    assert_equal 400, count
  end

  test "each side's timeout ends only its own wait" do
    queue = Thread::Queue.new
    patient = Fiber.schedule { queue.pop }
    thread = async { |task| assert_raises(Async::TimeoutError) { task.with_timeout(SHORT) { queue.pop } } }
    assert_raises(Timeout::Error) { Timeout.timeout(SHORT) { queue.pop } }
    thread.join
    async { queue << :late }.join
    assert_equal :late, patient.value
  end

  test "a task joins a built-in fiber" do
    gate = Thread::Queue.new
    fiber = Fiber.schedule { gate.pop }
    thread = async do |task|
      joiner = task.async { fiber.value }
      gate << :result
      joiner.wait
    end
    assert_equal :result, thread.value
  end

  test "a group in a task" do
    log = []
    thread = async do |task|
      values = Fiber.group(limit: 2) { |group| Array.new(4) { |n| group.schedule { sleep(0.001) && n } }.map(&:value) }
      waiting = Thread::Queue.new
      stopped = task.async { Fiber.group { |group| group.schedule { linger(log) } && waiting.close } }
      waiting.pop
      stopped.stop
      stopped.wait
      [values, log.dup]
    end
    assert_equal [[0, 1, 2, 3], [:ensured]], thread.value
    Thread::Light.scheduler.thread.kill.join
  end

  private

  def linger(log)
    sleep
  ensure
    sleep 0.001
    log << :ensured
  end

  def async(&) = Thread.new { Sync(&) }
end
