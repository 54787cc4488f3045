# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerDeepStacks < BuiltinSchedulerTest
  # `depth` gives the number of levels that fit. The second kind fills the machine stack first.
  DEPTH = <<~RUBY
    def in_ruby = ($levels += 1; in_ruby)
    def in_c = ($levels += 1; "x".sub("x") { eval("in_c") })
    def depth(kind)
      $levels = 0
      send(kind)
    rescue SystemStackError
      $levels
    end
    def in_thread(kind) = Thread.new { depth(kind) }.value
    def in_task(kind) = start { depth(kind) }.value
    def in_plain_fiber(kind) = Fiber.new { depth(kind) }.resume
  RUBY

  DEFAULTS = %w[FIBER THREAD].product(%w[VM MACHINE]).to_h { |owner, kind| ["RUBY_#{owner}_#{kind}_STACK_SIZE", nil] }.freeze

  def setup
    super
    omit "the sanitizer changes what a stack takes" if sanitized?
  end

  %i[in_ruby in_c].each do |kind|
    define_method("test_as_deep_as_a_thread_#{kind}") do
      assert_program(<<~RUBY, %w[true true], env: DEFAULTS)
        #{DEPTH}
        wanted = in_thread(:#{kind}) * 0.95
        2.times { p in_task(:#{kind}) >= wanted }
      RUBY
    end
  end

  def test_as_deep_as_a_thread_with_yjit
    omit "no YJIT" unless defined?(RubyVM::YJIT)
    assert_program("#{DEPTH}p in_task(:in_ruby) >= in_thread(:in_ruby) * 0.95", %w[true], env: DEFAULTS.merge("RUBYOPT" => "--yjit-call-threshold=1"))
  end

  def test_other_fibers_keep_their_size_and_lend_a_task_no_stack
    assert_program(<<~RUBY, %w[true true true], env: DEFAULTS)
      #{DEPTH}
      small, large = in_plain_fiber(:in_ruby), in_thread(:in_ruby)
      p small < large / 2, in_task(:in_ruby) >= large * 0.95, in_plain_fiber(:in_ruby) == small
    RUBY
  end

  def test_the_variables_decide_when_set
    { in_ruby: "RUBY_FIBER_VM_STACK_SIZE", in_c: "RUBY_FIBER_MACHINE_STACK_SIZE" }.each do |kind, variable|
      [128 << 10, 256 << 10, 2 << 20].each do |size|
        # The other stack is not to be the limit.
        env = DEFAULTS.merge("RUBY_FIBER_VM_STACK_SIZE" => (4 << 20).to_s, variable => size.to_s)
        assert_program("#{DEPTH}p in_task(:#{kind}).fdiv(in_plain_fiber(:#{kind})).between?(0.8, 1.2)", %w[true], env:, message: "#{variable}=#{size}")
      end
    end
  end

  def test_one_variable_leaves_the_other_stack_deep
    env = DEFAULTS.merge("RUBY_FIBER_MACHINE_STACK_SIZE" => (256 << 10).to_s)
    assert_program("#{DEPTH}p in_task(:in_ruby) >= in_thread(:in_ruby) * 0.95", %w[true], env:)
  end

  def test_deep_fibers_wait_and_overflow_without_harm_to_their_neighbours
    assert_program(<<~RUBY, %w[[5000]], env: DEFAULTS)
      #{DEPTH}
      def hold(levels, gate) = levels.zero? ? gate.pop.to_i : [levels.to_s, hold(levels - 1, gate)].then { |text, below| text.to_i == levels ? below + 1 : -1 }
      gate = Thread::Queue.new
      holders = Array.new(5) { start { hold(5000, gate) }.tap { in_task(:in_c) && in_task(:in_ruby) } }
      GC.start
      gate.close
      scheduler.run
      p holders.map(&:value).uniq
    RUBY
  end

  def test_a_parked_fiber_takes_14_kib_at_most_with_its_page_tables
    require "etc"
    omit "needs Linux with pages of 4 KiB" unless RUBY_PLATFORM.include?("64-linux") && Etc.sysconf(Etc::SC_PAGESIZE) == 4096
    omit "frames are larger without optimization" if RbConfig::CONFIG["optflags"].include?("-O0")
    assert_program(<<~RUBY, %w[true], env: DEFAULTS)
      def kib = File.read("/proc/self/status").scan(/^Vm(?:RSS|PTE):\\s+(\\d+)/).flatten.sum(&:to_i)
      gate = Thread::Queue.new
      before = kib
      20_000.times { Fiber.schedule { gate.pop } }
      each = (kib - before) / 20_000.0
      puts each <= 14 || each
      gate.close
    RUBY
  end

  def test_short_address_space_is_refused_clearly_and_then_reused
    linux_only
    assert_program(<<~RUBY, %w[true true true] * 2, env: DEFAULTS)
      #{DEPTH}
      wanted = in_thread(:in_ruby) * 0.95
      Process.setrlimit(:AS, (File.read("/proc/self/statm").to_i * 4096) + 200_000_000)
      2.times do
        gate = Thread::Queue.new
        fibers = []
        begin
          100_000.times { fibers << Fiber.schedule { gate.pop } }
        rescue FiberError => error
          p error.message.include?("stack"), fibers.size > 40
        end
        gate.close
        scheduler.run
        p in_task(:in_ruby) >= wanted
      end
    RUBY
  end
end
