# frozen_string_literal: true

require_relative "helper"
require "English"

# The rules of scheduler/extra/group/group.h, one case at a time.
class TestBuiltinSchedulerGroupCancel < BuiltinSchedulerTest
  OVERDUE = /is still running a second after it was cancelled:\n\tfrom /

  def setup
    super
    @log = []
    @gate = Thread::Queue.new
  end

  def test_members_get_an_exception
    endings = [:cancel.to_proc, ->(_) { raise IOError }, ->(group) { group.schedule { raise IOError } }, proc { @member.background = true }]
    endings.each do |ending|
      log = logged do
        Fiber.group do |group|
          @member = group.schedule { tidying(-> { @log << $ERROR_INFO.class << Thread.current.status }) { sleep } }
          ending.call(group)
        end
      end
      assert_equal [Fiber::Group::Cancel, "run", nil], log.first(2) << @member.value
    end
  end

  def test_background_fiber_of_the_scheduler_gets_it_too
    assert_program("Fiber.schedule { begin; sleep; ensure; p $!.class; end }.background = true", %w[Fiber::Group::Cancel])
  end

  def test_cancelled_twice
    log = logged do
      Fiber.group do |group|
        group.schedule { tidying { sleep } }
        2.times { group.cancel || sleep(0) }
        @gate.close
        raise IOError
      end
    end
    assert_equal [:tidied, IOError], log
  end

  def test_member_that_is_leaving_is_left_alone
    { -> { raise IOError } => IOError, -> { throw :out } => :returned, -> { Fiber.current.kill } => :returned, -> {} => :returned }.each do |leave, result|
      log = logged do
        Fiber.group do |group|
          group.schedule { catch(:out) { tidying(&leave) } }
          group.cancel || sleep(0.001)
          @gate.close
        end
      end
      assert_equal [:tidied, result], log
    end
  end

  def test_block_that_is_leaving_is_left_alone
    { -> { raise IndexError } => IndexError, -> { throw :out } => :returned, -> { Timeout.timeout(0.001) { sleep } } => Timeout::Error }.each do |leave, result|
      assert_equal([:tidied, [IOError], result], logged { catch(:out) { failing_group { tidying(&leave) } } })
    end
  end

  def test_kill_of_the_owner_goes_on
    assert_equal([:tidied, [IOError], :returned], logged { Fiber.schedule { outcome { failing_group { tidying { sleep } } } && (@log << :on) }.kill.join })
  end

  def test_rescue_clause_that_raises_again_is_left_alone
    log = logged do
      failing_group do
        raise IndexError
      rescue IndexError
        @gate.pop
        raise
      end
    end
    assert_equal [[IOError], IndexError], log
  end

  def test_rescue_clause_that_retries_is_cancelled_at_once
    log = logged do
      Fiber.group do |group|
        group.schedule do
          raise IOError
        rescue IOError
          raise if @gate.pop

          @log << :retried
          retry if @log.one?
        end
        group.cancel || sleep(0)
        @gate.close
      end
    end
    assert_equal [:returned], log
  end

  def test_it_strikes_once_what_was_leaving_is_rescued
    assert_equal([:tidied, IOError], logged { failing_group { outcome { tidying { raise IndexError } } && sleep } })
  end

  def test_error_that_leaves_a_mask_is_not_replaced
    assert_equal([[IOError], IndexError], logged { failing_group { Thread.handle_interrupt(Object => :never) { @gate.pop || raise(IndexError) } } })
  end

  def test_error_in_the_clean_up_of_c_code_is_not_replaced
    log = logged { failing_group { IO.popen([EnvUtil.rubybin, "--disable-gems", "-e", "sleep 0.05"]) { raise IndexError } } }
    assert_equal [[IOError], IndexError], log
  end

  def test_outer_cancellation_survives_an_inner_failure
    log = logged do
      Fiber.group do |outer|
        outer.schedule { outcome { failing_group { tidying { sleep } } } && (@log << :on) }
        outer.cancel
      end
    end
    assert_equal [:tidied, [IOError], :returned], log
  end

  def test_cancellation_that_a_timeout_has_replaced_comes_again
    assert_program(<<~RUBY, %w[Timeout::Error nil])
      gate = Thread::Queue.new
      member = Fiber.group do |outer|
        outer.schedule do
          p(outcome { Fiber.group { |inner| inner.schedule { begin; sleep; ensure; gate.pop; end } } })
          sleep
        end.tap { outer.cancel || sleep(0.001) }.tap { _1.raise(Timeout::Error) || gate.close }
      end
      p member.value
    RUBY
  end

  def test_inner_timeout_does_not_replace_an_outer_one
    assert_in_fibers(Timeout::Error) do
      work = -> { Fiber.group { |group| group.schedule { tidying(-> { sleep 0.1 }) { sleep } } } }
      outcome { Timeout.timeout(0.001) { outcome { Timeout.timeout(0.05) { work.call } } && :went_on } }
    end
  end

  def test_block_may_schedule_while_something_leaves_it
    log = logged { failing_group { |group| tidying(-> { @gate.pop || group.schedule { @log << :ran } }) { raise IndexError } } }
    assert_equal [:ran, [IOError], IndexError], log
  end

  def test_error_of_the_block_is_reported_if_a_kill_replaces_it
    log = logged do
      owner = Fiber.schedule { Fiber.group { |group| group.schedule { tidying { sleep } } && raise(IOError) } }
      owner.kill && @gate.close && owner.join
    end
    assert_equal [:tidied, [IOError], :returned], log
  end

  def test_error_of_a_member_is_reported_if_a_kill_comes_during_another_report
    with_scheduler do |scheduler|
      scheduler.on_error { |error| (@log << error.class).one? && @gate.pop }
      owner = Fiber.schedule { Fiber.group { |group| tidying(-> { raise IndexError }) { group.schedule { raise IOError } } } }
      owner.kill.join
    end
    assert_equal [IndexError, IOError], @log
  end

  def test_first_signal_leaves_the_clean_up_alone_and_nothing_replaces_it
    assert_process(<<~RUBY, %w[tidied], /IndexError/, status: :TERM)
      Fiber.group do |group|
        group.schedule do
          sleep
        ensure
          Process.kill(:TERM, $$)
          sleep 0.01
          Thread.main.raise(IndexError)
          sleep 0.01
          puts :tidied
        end
        break
      end
    RUBY
  end

  def test_second_signal_reaches_the_members_of_members
    assert_process(<<~RUBY, [], status: :TERM)
      Fiber.group do |outer|
        outer.schedule { Fiber.group { |inner| inner.schedule { begin; sleep; ensure; Process.kill(:TERM, $$); sleep; end } } }
        Process.kill(:TERM, $$)
        sleep
      end
    RUBY
  end

  def test_trap_handler_is_left_alone
    assert_process(<<~RUBY, %w[handled IOError])
      gate = Thread::Queue.new
      p(outcome do
        Fiber.group do |group|
          member = group.schedule { gate.pop || raise(IOError) }
          trap(:USR1) { gate.close && Fiber.join_any([member]) && puts(:handled) }
          group.schedule { sleep(0.001) && Process.kill(:USR1, $$) }
          sleep
        end
      end)
    RUBY
  end

  def test_member_that_swallows_it_is_warned_and_killed
    needs_method(Fiber, :thread)
    assert_process(<<~RUBY, %w[swallowed swallowed aborting], OVERDUE)
      Fiber.group do |group|
        group.schedule do
          loop { begin; sleep; rescue Exception; puts :swallowed; end }
        ensure
          puts Thread.current.status
        end
        group.cancel
      end
    RUBY
  end

  def test_only_an_ensure_clause_that_it_passes_through_has_all_the_time
    assert_process(<<~RUBY, %w[Fiber::Group::Cancel tidied], /\A.*#{OVERDUE}-:3:.*\n(\tfrom .*\n)*\z/)
      gate = Thread::Queue.new
      Fiber.group do |group|
        group.schedule { begin; sleep; rescue Exception; sleep; ensure; p $!.class; gate.close; end }
        group.schedule { begin; sleep; ensure; gate.pop; sleep 0.01; puts :tidied; end }
        group.cancel
      end
    RUBY
  end

  def test_loops_that_wait_only_in_ensure_clauses_end
    assert_process(<<~RUBY, %w[ended], /#{OVERDUE}.*cleaning up after.*IOError/m)
      Fiber.group do |group|
        group.schedule { loop { begin; rand; ensure; sleep 60; end } }
        group.schedule { loop { outcome { begin; raise IOError; ensure; sleep 0.01; end } } }
        group.cancel
      end
      puts :ended
    RUBY
  end

  def test_block_that_swallows_it_is_cancelled_again
    assert_process(<<~RUBY, %w[IOError], OVERDUE)
      p(outcome { Fiber.group { |group| begin; group.schedule { raise IOError }; rescue Exception; end; sleep } })
    RUBY
  end

  def test_closing_spares_a_member_that_is_cleaning_up
    assert_program(<<~RUBY, %w[tidied], status: 3)
      Fiber.schedule { Fiber.group { |group| group.schedule { begin; sleep; ensure; sleep 0.01; puts :tidied; end } && group.cancel } }
      sleep 0
      exit 3
    RUBY
  end

  def test_a_rescue_clause_whose_calls_were_optimized_away
    assert_process("Fiber.group { |g| g.schedule { delay = 9; begin; raise; rescue; sleep [delay, 99].min; end }; g.cancel }; p :ended", %w[:ended])
  end

  def test_a_deferred_cancellation_does_not_strike_in_a_computation
    log = logged do
      Fiber.group do |group|
        group.schedule do
          tidying { nil }
          3.times { ObjectSpace.define_finalizer(Object.new, proc {}) && GC.start(full_mark: false) }
          300_000.times { "x" * 100 }
          @log << :computed
          sleep
        end
        group.cancel
        @gate.close
      end
    end
    assert_equal %i[tidied computed returned], log
  end

  def test_a_loop_that_waits_only_while_it_jumps_is_cancelled
    assert_process(<<~RUBY, %w[:ended])
      def step = begin; yield; ensure; sleep 0.001; end
      def find = step { return 1 }
      error = IOError.new
      $stderr = File.open(File::NULL, "w")
      Fiber.group do |group|
        [-> { find }, -> { step { break } }, -> { catch(:out) { step { throw :out } } }, -> { step { step { raise error } } rescue nil }].each do |jump|
          group.schedule { loop { jump.call } }
        end
        group.cancel
      end
      p :ended
    RUBY
  end

  def test_one_error_may_pass_through_many_clauses
    nest = ->(depth) { tidying(-> { sleep(0.001) && (@log << depth) }) { depth.zero? ? raise(IOError) : nest.call(depth - 1) } }
    assert_equal([*0..20, IOError], logged { Fiber.group { |group| group.schedule { nest.call(20) } && group.cancel } })
  end

  def test_an_error_that_c_code_has_swallowed_does_not_hold_it_off
    assert_process(<<~RUBY, %w[:ended], /cleaning up after.*swallowed/m)
      require "-test-/builtin_scheduler"
      Fiber.group { |group| group.schedule { Bug::Scheduler.swallow { raise "swallowed" }; sleep } && group.cancel }
      p :ended
    RUBY
  end

  def test_it_waits_for_the_flush_of_a_close
    reader, writer = pipe
    size = 0
    size += 4096 while writer.write_nonblock("x" * 4096, exception: false) == 4096
    writer.sync = false
    log = logged do
      Fiber.group do |group|
        group.schedule { (writer << "last").close }
        group.cancel
        sleep 0.001
        @log << reader.read(size + 4)[size..]
      end
    end
    assert_equal ["last", :returned], log
  end

  def test_it_does_not_replace_a_jump_that_c_code_is_cleaning_up_after
    reader, writer = pipe
    log = logged do
      @log << catch(:out) do
        failing_group do
          Fiber.schedule { @gate.pop || writer.close }
          IO.popen([EnvUtil.rubybin, "--disable-gems", "-e", "$stdin.read"], in: reader) { throw :out, :thrown }
        end
      end
    end
    assert_equal [[IOError], :thrown, :returned], log
  end

  def test_a_copy_of_the_blocks_cancellation_gives_way_to_the_error
    log = logged do
      failing_group do
        sleep
      rescue Fiber::Group::Cancel => error
        raise error, "with more context"
      end
    end
    assert_equal [IOError], log
  end

  def test_a_failed_group_does_not_cancel_a_member_of_an_outer_one
    log = logged do
      Fiber.group do |outer|
        inbox = Thread::Queue.new
        outer.schedule do
          @log << outcome { inbox.pop.schedule { @log << :started } }
          @gate.close
        end
        @log << outcome do
          Fiber.group { |inner| inner.schedule { tidying(-> { (inbox << inner) && @gate.pop }) { sleep } } && inner.schedule { raise IOError } }
        end
      end
    end
    assert_equal [FiberError, IOError, :returned], log
  end

  def test_an_inner_group_does_not_report_what_an_outer_one_raises
    log = logged do
      Fiber.group do |outer|
        failing = outer.schedule { sleep(0.01) && raise(IOError) }
        Fiber.group { |inner| inner.schedule { tidying(-> { failing.join }) { sleep } } }
      end
    end
    assert_equal [IOError], log
  end

  def test_a_closed_stderr_does_not_replace_what_is_leaving
    assert_process(<<~RUBY, %w[:broken])
      $stderr = IO.pipe.last.tap(&:close)
      p(Fiber.group { |group| group.schedule { sleep(0.001) && raise("lost") }; begin; break :broken; ensure; sleep 0.05; end })
    RUBY
  end

  private

  # What the block logs, with each reported error as [class], and then how it ended.
  def logged
    @log = []
    @gate = Thread::Queue.new
    with_scheduler do |scheduler|
      scheduler.on_error { |error| @log << [error.class] }
      @log << outcome { yield.then { :returned } }
    end
  end

  # A member fails at the block's first long wait. The gate opens after that.
  def failing_group
    Fiber.group do |group|
      member = group.schedule { sleep(0.02) && raise(IOError) }
      Fiber.schedule { Fiber.join_any([member]) && sleep(0.001) && @gate.close }
      yield group
    end
  end

  def tidying(clean_up = -> { @gate.pop || (@log << :tidied) })
    yield
  ensure
    clean_up.call
  end
end
