# frozen_string_literal: true

require_relative "helper"

# Whatever ends a sleep may come before, during or just after a spin.
class TestBuiltinSchedulerSpin < BuiltinSchedulerTest
  DELAYS = ([0] * 10) + (0..200).step(10).map { |microseconds| microseconds / 1e6 }

  # For a program: whether its scheduler has spun, where that can be told.
  SPUN = "(!scheduler.respond_to?(:stats) || scheduler.stats.fetch(:spins) > 0)"

  def test_it_spins_for_a_thread_that_is_in_line_for_the_gvl
    assert_spins(1.., <<~RUBY)
      there, back = Array.new(2) { Thread::Queue.new }
      Thread.new { loop { back << there.pop } }
      100.times { (there << 1) && back.pop }
    RUBY
  end

  def test_it_spins_for_a_new_job
    assert_spins(1.., '1000.times { Addrinfo.ip("localhost") }')
  end

  def test_it_does_not_spin_when_nobody_is_about_to_answer
    assert_spins(0..0, <<~RUBY)
      thread = Thread.new { sleep }
      Fiber.blocking { Thread.pass until thread.stop? }
      20.times { sleep 0.001 }
    RUBY
  end

  # Each doubles the number of sleeps before the next, so about eight are made.
  def test_spins_in_vain_become_rare
    assert_spins(1..20, <<~RUBY)
      there = Thread::Queue.new
      Thread.new { loop { there.pop } }
      300.times { (there << 1) && sleep(0.001) }
    RUBY
  end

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
    assert_program(<<~RUBY, ["{IOError => 600}", "600", "true"])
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
      p delays.map { |delay| outcome { requests << [delay, -> { Thread.main.raise(IOError) }]; scheduler.run } }.tally
      sleeper.kill
      Fiber.schedule { p delays.sum { |delay| requests << [delay, -> { Process.kill(:USR1, $$) }]; signals.pop } }
      scheduler.run
      p #{SPUN}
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
    assert_program(<<~RUBY, %w[true true fatal])
      there, back = Array.new(2) { Thread::Queue.new }
      Thread.new { Fiber.set_scheduler(:builtin); Fiber.schedule { loop { back << there.pop } } }
      Fiber.schedule { 1000.times { (there << 1) && back.pop } && p(idle?) }
      scheduler.run
      p #{SPUN}
      begin
        Fiber.schedule { (there << 1) && back.pop && back.pop }
        scheduler.run
      rescue Exception => error
        p error.class
        exit!(0)
      end
    RUBY
  end

  private

  # Runs `code` in a fiber of a new process, where no other test's thread can want the GVL.
  def assert_spins(expected, code)
    needs_method(Fiber::BuiltinScheduler, :stats)
    assert_program(<<~RUBY, %w[true])
      Fiber.schedule do
        #{code}
        spins = scheduler.stats.fetch(:spins)
        puts (#{expected}).cover?(spins) || spins
      end
    RUBY
  end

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
    result = yield ->(delay, &action) { requests << [delay, action] }
    assert_operator Fiber.scheduler.stats.fetch(:spins), :>, 0 if Fiber.scheduler.respond_to?(:stats)
    result
  ensure
    requests.close
    partner.join
  end
end
