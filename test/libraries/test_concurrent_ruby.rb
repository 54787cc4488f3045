# frozen_string_literal: true

require "concurrent"
require_relative "helper"

class TestConcurrentRuby < LibraryTest
  [Concurrent::ThreadLocalVar, Concurrent::FiberLocalVar].each do |type|
    compare "each strand has its own #{type}" do
      variable = type.new(:default)
      meet = meeting(20)
      values = strands(20) do |index|
        found = variable.value
        variable.value = index
        meet.call
        [found, variable.value]
      end
      assert_equal Array.new(20) { |index| [:default, index] }, values.map(&:value)
      assert_equal :default, variable.value
    end
  end

  compare "a ThreadLocalVar reaches the fibers that its strand resumes" do
    variable = Concurrent::ThreadLocalVar.new
    meet = meeting(5)
    values = strands(5) { |index| variable.bind(index) { Enumerator.produce { meet.call.then { variable.value } }.next } }
    assert_equal [*0...5], values.map(&:value)
  end

  [Concurrent::ReentrantReadWriteLock, Concurrent::ReadWriteLock].each do |type|
    compare "readers share a #{type} and a writer waits for them" do
      lock = type.new
      meet = meeting(4)
      events, finish = Array.new(2) { Thread::Queue.new }
      readers = strands(3) { lock.with_read_lock { meet.call.then { events << finish.pop } } }
      meet.call
      writer = strand { lock.with_write_lock { events << :written } }
      assert_nil writer.join(SHORT)
      3.times { finish << :read }
      [*readers, writer].each(&:join)
      assert_equal %i[read read read written], Array.new(4) { events.pop }
    end
  end

  compare "only its holder can take a ReentrantReadWriteLock again" do
    lock = Concurrent::ReentrantReadWriteLock.new
    attempts = -> { [lock.try_write_lock && lock.release_write_lock, lock.try_read_lock && lock.release_read_lock] }
    assert_equal([[true, true], [false, false]], lock.with_write_lock { [attempts.call, strand { attempts.call }.value] })
  end

  compare "a Semaphore admits three at a time" do
    semaphore = Concurrent::Semaphore.new(3)
    inside = Concurrent::AtomicFixnum.new
    barrier = Concurrent::CyclicBarrier.new(3)
    counts = strands(12) do
      semaphore.acquire do
        inside.increment.tap do
          barrier.wait
          inside.decrement
        end
      end
    end
    assert_equal 3, counts.map(&:value).max
  end

  compare "strands wait for futures that a thread pool runs" do
    pool = release(Concurrent::FixedThreadPool.new(10), :shutdown)
    latch = Concurrent::CountDownLatch.new(10)
    results = strands(10) { |index| Concurrent::Promises.future_on(pool) { latch.tap(&:count_down).wait && index }.then(&:succ).value! }
    assert_equal [*1..10], results.map(&:value)
  end
end
