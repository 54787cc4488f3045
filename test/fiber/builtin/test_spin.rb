# frozen_string_literal: true

require_relative "helper"

# Whatever ends a sleep may come before, during or just after a spin.
class TestBuiltinSchedulerSpin < BuiltinSchedulerTest
  DELAYS = ([0] * 10) + (0..200).step(10).map { |microseconds| microseconds / 1e6 }

  def test_no_answer_is_lost
    assert_like_threads([DELAYS * 20] * 3) do
      with_partner do |ask|
        queue = Thread::Queue.new
        reader, writer = pipe
        [(DELAYS * 20).map { |delay| ask.call(delay) { queue << delay } && queue.pop },
         (DELAYS * 20).map { |delay| ask.call(delay) { writer.puts(delay) } && Float(reader.gets) },
         (DELAYS * 20).map { |delay| ask.call(delay) { queue << delay } && sleep(1e-5) && queue.pop }]
      end
    end
  end

  def test_no_interrupt_is_lost
    assert_program(<<~RUBY, ["{IOError => 600}", "600"])
      requests, signals = Array.new(2) { Thread::Queue.new }
      trap(:USR1) { signals << 1 }
      Thread.ignore_deadlock = true # Ruby does not count a signal that is on its way
      Thread.new do
        loop do
          delay, action = requests.pop
          due = now + delay
          nil while now < due
          action.call
        end
      end
      delays = Array.new(600) { |index| index.even? ? 0 : index / 3e6 }
      sleeper = Fiber.schedule { sleep }
      p delays.map { |delay| outcome { requests << [delay, -> { Thread.main.raise(IOError) }]; sleeper.join } }.tally
      sleeper.kill
      Fiber.schedule { p delays.sum { |delay| requests << [delay, -> { Process.kill(:USR1, $$) }]; signals.pop } }
    RUBY
  end

  def test_the_other_thread_may_collect_garbage
    assert_in_fibers(%w[0 1 2 3 4]) do
      with_partner do |ask|
        queue = Thread::Queue.new
        Array.new(5) { |index| ask.call(0) { GC.start || (queue << index.to_s) } && queue.pop }
      end
    end
  end

  def test_it_ends_when_there_is_nothing_to_do
    assert_program(<<~RUBY, %w[true fatal])
      there, back = Array.new(2) { Thread::Queue.new }
      Thread.new { Fiber.set_scheduler(:builtin); Fiber.schedule { loop { back << there.pop } } }
      Fiber.schedule { 1000.times { (there << 1) && back.pop } && p(idle?) }.join
      begin
        Fiber.schedule { (there << 1) && back.pop && back.pop }.join
      rescue Exception => error
        p error.class
        exit!(0)
      end
    RUBY
  end

  private

  # Yields a lambda that has another thread compute for some seconds, and then call a block.
  def with_partner
    requests = Thread::Queue.new
    partner = Thread.new do
      while (delay, action = requests.pop)
        due = now + delay
        nil while now < due
        action.call
      end
    end
    yield ->(delay, &action) { requests << [delay, action] }
  ensure
    requests.close
    partner.join
  end
end
