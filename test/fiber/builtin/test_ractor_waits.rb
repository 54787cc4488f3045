# frozen_string_literal: true

require_relative "helper"

# Each test has a process of its own, since a second Ractor changes the VM for good.
class TestBuiltinSchedulerRactorWaits < BuiltinSchedulerTest
  { take: ["ractor = Ractor.new { Ractor.receive }", "ractor.take", "ractor.send(:answer)"],
    select: ["ractor = Ractor.new { Ractor.receive }", "Ractor.select(ractor).last", "ractor.send(:answer)"],
    receive: ["", "Ractor.receive", "Ractor.new(Ractor.current) { _1.send(:answer) }"],
    receive_if: ["", "Ractor.receive_if { _1 == :answer }", "Ractor.new(Ractor.current) { _1.send(:answer) }"],
    yield: ["", "Ractor.yield(1) || :answer", "Ractor.new(Ractor.current, &:take)"] }.each do |name, (arrange, wait, release)|
    define_method("test_#{name}") do
      assert_program_like_threads(<<~RUBY, ["[Timeout::Error, false, :answer]"])
        #{arrange}
        cancelled = outcome { Timeout.timeout(0.02) { #{wait} } }
        waiter = start { #{wait} }
        sleep 0.02
        early = waiter.done?
        #{release}
        p [cancelled, early, waiter.value]
      RUBY
    end
  end

  # Core polls then, in a thread too.
  def test_receive_if_behind_an_unwanted_message
    assert_program_anywhere(<<~RUBY, ["[2, 1]"])
      Ractor.current.send(1)
      waiter = start { Ractor.receive_if(&:even?) }
      sleep 0.02
      Ractor.current.send(2)
      p [waiter.value, Ractor.receive]
    RUBY
  end

  def test_receive_if_blocks_that_wait
    assert_program_anywhere(<<~RUBY, ["[1, 2]", "[Timeout::Error, 3, 4]", "[5, 6]"])
      slowly = ->(wanted) { start { Ractor.receive_if { sleep(0.02) && wanted === _1 } } }
      Ractor.current.send(1).send(2)
      p [slowly[Integer], slowly[Integer]].map(&:value)

      Ractor.current.send(3).send(4)
      first = slowly[3]
      p [start { Timeout.timeout(0.005) { Ractor.receive_if { false } } }.value, first.value, Ractor.receive]

      Ractor.current.send(5)
      choosy = slowly[6]
      p [Ractor.receive, Ractor.current.send(6) && choosy.value]
    RUBY
  end

  def test_a_failed_yield_leaves_its_taker_to_the_next
    assert_program_anywhere(<<~RUBY, ["[IOError, :second]"])
      class Uncopyable
        def initialize_copy(*) = $copying.close && sleep(0.02) && raise(IOError)
      end
      $copying = Thread::Queue.new
      taker = Ractor.new(Ractor.current) { |parent| parent.take }
      first = start { Ractor.yield(Uncopyable.new) }
      $copying.pop
      Ractor.yield(:second)
      p [first.value, taker.take]
    RUBY
  end

  def test_closing_the_port_that_a_fiber_of_the_same_ractor_takes_from
    assert_program_anywhere("taker = start { Ractor.current.take }; Ractor.current.close_outgoing; p taker.value", %w[Ractor::ClosedError])
  end

  def test_selecting_among_busy_ractors
    assert_program_anywhere(<<~RUBY, ["[[1, 2]]"])
      workers = Array.new(2) { Ractor.new(Ractor.current) { |parent| loop { Ractor.yield(1) || parent.send(2) } } }
      p Array.new(4) { start { Array.new(2000) { Ractor.select(*workers, Ractor.current).last }.uniq.sort } }.map(&:value).uniq
    RUBY
  end

  # The main Ractor loads the file, and answers into the stack of the fiber that asked.
  def test_a_cancelled_require_finishes_first
    needs_main_program_waits
    assert_program(<<~RUBY, %w[loaded cancelled])
      require "tmpdir"
      Dir.mktmpdir do |directory|
        File.write(feature = File.join(directory, "feature.rb"),
                   "$asker.send(:loading); sleep 0.001 until File.exist?(__FILE__ + '.cancelled'); sleep 0.05; puts 'loaded'")
        $asker = Ractor.new(feature) do |path|
          Fiber.set_scheduler(:builtin)
          loader = start { require path }
          Ractor.receive
          loader.cancel
          File.write(path + ".cancelled", "")
          loader.value == RuntimeError && :cancelled
        end
        puts $asker.take
      end
    RUBY
  end

  def test_errors
    assert_program_like_threads(<<~RUBY, ["[Ractor::RemoteError, Ractor::ClosedError, Ractor::ClosedError]"])
      failing = Ractor.new { Thread.current.report_on_exception = false; Ractor.receive; raise "broken" }
      idle = Ractor.new { Ractor.receive }
      p([[-> { failing.take }, -> { failing.send(1) }], [-> { idle.take }, -> { idle.close_outgoing }],
         [-> { Ractor.receive }, -> { Ractor.current.close_incoming }]].map { |wait, release| start(&wait).tap { release.call }.value })
    RUBY
  end

  def test_many_fibers_wait_at_once
    assert_program_anywhere(<<~RUBY, %w[true true true])
      worker = Ractor.new(Ractor.current) { |parent| loop { Ractor.receive.then { Ractor.yield(_1); parent.send(_1) } } }
      takers, receivers = [-> { worker.take }, -> { Ractor.receive }].map { |wait| Array.new(200) { start(&wait) } }
      p !scheduler.respond_to?(:waits) || scheduler.waits.map { _1[:waiting_for] }.uniq - [:running] == [:ractor]
      200.times { worker.send(_1) }
      [takers, receivers].each { |strands| p strands.map(&:value).sort == [*0...200] }
    RUBY
  end

  def test_in_the_main_program_and_in_another_ractor
    needs_main_program_waits
    assert_program(<<~RUBY, %w[3])
      ractor = Ractor.new do
        Fiber.set_scheduler(:builtin)
        Fiber.schedule { sleep 0.01; Ractor.current.send(1) }
        Ractor.receive + Ractor.receive
      end
      Fiber.schedule { sleep 0.02; ractor.send(2) }
      p ractor.take
    RUBY
  end

  def test_a_cancelled_taker_stays_until_the_message_is_copied
    assert_program_anywhere(<<~RUBY, %w[copied IOError next])
      class Slow
        def initialize(parent) = @parent = parent
        def initialize_copy(*) = @parent.send(:copying) && Ractor.receive && puts("copied")
      end
      ractor = Ractor.new(Ractor.current) { |parent| $stdout.sync = true; Ractor.yield(Slow.new(parent)); :next }
      taker = start { ractor.take }
      Ractor.receive
      taker.cancel(ArgumentError)
      taker.cancel(IOError)
      Fiber.schedule { sleep 0.02; ractor.send(:go) }
      puts taker.value, ractor.take
    RUBY
  end

  def test_a_trap_handler_closes_the_scheduler
    needs_main_program_waits
    assert_program(<<~RUBY, %w[answer])
      ractor = Ractor.new { Process.kill(:USR1, Process.pid) if Ractor.receive && sleep(0.05); Ractor.receive }
      trap(:USR1) { Fiber.set_scheduler(nil); ractor.send(:answer) }
      puts ractor.send(:go).take
    RUBY
  end

  def test_a_forked_child_has_no_waiters
    assert_program_anywhere(<<~RUBY, %w[child parent])
      waiter = start { Ractor.receive }
      Process.wait(fork { GC.start; puts Ractor.current.send(:child) && Ractor.receive })
      Ractor.current.send(:parent)
      puts waiter.value
    RUBY
  end

  private

  # Runs `code` in a fiber, and as the main program if that lets fibers run.
  def assert_program_anywhere(code, stdout)
    assert_program("Fiber.schedule do #{code}\nend", stdout, message: "in a fiber")
    assert_program(code, stdout, message: "in the main program") if main_program_waits?
  end
end
