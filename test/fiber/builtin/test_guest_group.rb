# frozen_string_literal: true

require_relative "light_helper"
require_relative "../scheduler"

# Fiber.group under a scheduler that is not the built-in one.
class TestBuiltinSchedulerGuestGroup < LightThreadTest
  def test_the_block_stays_and_the_members_run_beside_the_light_threads
    assert_as_guest([true, [Thread::Light.scheduler] * 3]) do |log|
      fiber = Fiber.current
      members = Fiber.group { |group| (log << (Fiber.current == fiber)) && Array.new(3) { group.schedule { sleep(0.001) && Fiber.scheduler } } }
      log << members.reject(&:alive?).map(&:value)
    end
  end

  def test_the_other_fibers_run_meanwhile
    log = []
    gate = Thread::Queue.new
    under_another do
      Fiber.schedule { Fiber.group { |group| group.schedule { gate.pop || (log << :member) } } && (log << :ended) }
      Fiber.schedule { sleep(0.01) && (log << :neighbour) && gate.close }
    end
    assert_equal %i[neighbour member ended], log
  end

  def test_limit
    assert_as_guest([0, 0, 1, 1, 2, 2]) do |log|
      Fiber.group(limit: 1) { |group| 3.times { |n| group.schedule { (log << n) && sleep(0.001) && (log << n) } } }
    end
  end

  def test_a_member_schedules_more
    assert_as_guest([1]) { |log| Fiber.group { |group| group.schedule { sleep(0.001) && group.schedule { sleep(0.001) && (log << 1) } } } }
  end

  def test_the_first_error_cancels_the_rest
    assert_as_guest([:ensured, IOError]) do |log|
      log << outcome { Fiber.group { |group| linger(group, log) && group.schedule { sleep(0.001) && raise(IOError) } } }
    end
  end

  def test_the_block_hears_of_an_error_when_it_schedules
    assert_as_guest([IOError]) do |log|
      log << outcome { Fiber.group { |group| group.schedule { raise IOError } && loop { group.schedule { log << :started } } } }
    end
  end

  def test_an_error_that_the_block_made_of_a_cancellation_gives_way
    Thread::Light.scheduler.on_error { |error| @reported = error.class }
    assert_as_guest([:ensured, IOError]) do |log|
      log << outcome { Fiber.group { |group| linger(group, log).tap { group.schedule { raise IOError } }.value.size } }
    end
    assert_equal NoMethodError, @reported
  end

  def test_no_member_outlives_the_block
    assert_as_guest([:ensured, IOError, :ensured, :broken, :ensured, :thrown]) do |log|
      log << outcome { Fiber.group { |group| linger(group, log) && raise(IOError) } }
      log << Fiber.group { |group| linger(group, log) && (break :broken) }
      log << catch(:out) { Fiber.group { |group| linger(group, log) && throw(:out, :thrown) } }
    end
  end

  def test_an_exception_while_it_waits_for_the_members
    log = []
    gate = Thread::Queue.new
    under_another do
      guest = Fiber.schedule { log << outcome { Fiber.group { |group| linger(group, log) && gate.close } } }
      Fiber.schedule { gate.pop || guest.raise(IOError) }
    end
    assert_equal [:ensured, IOError], log
  end

  def test_cancel_and_background
    assert_as_guest(%i[ensured ensured]) do |log|
      Fiber.group { |group| linger(group, log) && group.cancel }
      Fiber.group { |group| linger(group, log).background = true }
    end
  end

  def test_in_the_blocking_fiber
    assert_equal(1, under_another { Fiber.group { |group| group.schedule { sleep(0.001) && 1 } }.value })
  end

  def test_a_forked_child_has_no_members
    assert_process(<<~RUBY, %w[FiberError child member parent])
      require #{File.expand_path("../scheduler", __dir__).dump}
      Fiber.set_scheduler(Scheduler.new)
      gate = Queue.new
      pid = Fiber.group do |group|
        group.schedule { gate.pop; puts :member }
        fork.tap { |child| child ? Process.wait(child) && gate.close : p(outcome { group.schedule { nil } }) }
      end
      puts pid ? :parent : :child
    RUBY
  end

  def test_the_end_of_the_program
    assert_process(<<~RUBY, %w[ensured])
      require #{File.expand_path("../scheduler", __dir__).dump}
      gate = Queue.new
      Thread.new do
        Fiber.set_scheduler(Scheduler.new)
        Fiber.group { |group| group.schedule { begin; sleep; ensure; puts :ensured; end } && gate.close }
      end
      gate.pop
    RUBY
  end

  private

  def under_another = in_thread { Fiber.set_scheduler(Scheduler.new) && yield }

  def assert_as_guest(expected)
    log = []
    under_another { Fiber.schedule { yield log } }
    assert_equal expected, log
  end

  def linger(group, log)
    group.schedule do
      sleep
    ensure
      sleep 0.001
      log << :ensured
    end
  end
end
