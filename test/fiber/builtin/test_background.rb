# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerBackground < BuiltinSchedulerTest
  def setup
    super
    @log = []
  end

  def test_keeps_no_group_open
    in_thread do
      Fiber.group do |group|
        group.schedule { linger }.background = true
        group.schedule { work }
      end
      assert_equal %i[worked ensured], @log
    end
  end

  def test_keeps_no_scheduler_open
    with_scheduler do
      Fiber.schedule { linger }.background = true
      Fiber.schedule { work }
    end
    assert_equal %i[worked ensured], @log
  end

  def test_keeps_no_program_alive
    assert_program(<<~RUBY, %w[main ensured])
      Fiber.schedule { begin; loop { sleep 0.001 }; ensure; sleep 0.001; puts :ensured; end }.background = true
      puts :main
    RUBY
  end

  def test_lives_while_the_block_does
    in_thread do
      Fiber.group do |group|
        group.schedule { linger }.background = true
        group.schedule { nil }
        work
      end
    end
    assert_equal %i[worked ensured], @log
  end

  def test_run_ends_it
    with_scheduler do |scheduler|
      Fiber.schedule { linger }.background = true
      scheduler.run
      assert_equal %i[ensured], @log
    end
  end

  def test_its_own_groups_keep_nothing_open
    with_scheduler do
      Fiber.schedule { Fiber.group { |group| group.schedule { linger } && sleep(0) && group.schedule { linger } } }.background = true
      Fiber.schedule { work }
    end
    assert_equal %i[worked ensured ensured], @log
  end

  def test_marked_while_others_wait_for_it
    body = proc { work && (Fiber.current.background = true) && linger }
    in_thread { Fiber.group { |group| group.schedule(&body) } }
    with_scheduler { Fiber.schedule(&body) }
    assert_equal %i[worked ensured] * 2, @log
  end

  def test_unmarked_again
    with_scheduler do
      fiber = Fiber.schedule { work }
      assert_equal([true, true, false], [true, true, false].map { |value| fiber.tap { fiber.background = value }.background? })
    end
    assert_equal %i[worked], @log
  end

  def test_takes_no_place
    in_thread do
      Fiber.group(limit: 1) do |group|
        group.schedule { linger }.background = true
        2.times { group.schedule { (@log << :began) && work } }
      end
    end
    assert_equal %i[began worked began worked ensured], @log
  end

  def test_its_error_fails_the_group
    in_thread do
      assert_raise(IOError) { Fiber.group { |group| (group.schedule { work && raise(IOError) }.background = true) && sleep } }
    end
  end

  def test_bad_use
    with_scheduler do
      assert_raise(FiberError) { Fiber.current.background = true }
      assert_raise(ArgumentError) { Fiber.schedule { nil }.background = 1 }
      assert_equal [false, false], [Fiber.current, Fiber.new { nil }].map(&:background?)
    end
  end

  private

  def work = sleep(0.005) && (@log << :worked)

  def linger
    sleep
  ensure
    sleep 0.001
    @log << :ensured
  end
end
