# frozen_string_literal: true

require "test/unit"

class TestFiberRactorInterrupt < Test::Unit::TestCase
  def test_take = assert_waits_for_the_copy("ractor.take")
  def test_select = assert_waits_for_the_copy("Ractor.select(ractor)")
  def test_take_interrupted_twice = assert_waits_for_the_copy("ractor.take", "thread.raise(Interrupt)")

  # The message wakes the thread, which then polls until the copy is done.
  def test_select_after_a_wake_up = assert_waits_for_the_copy("Ractor.select(ractor, Ractor.current)", "Ractor.current.send(1)")

  private

  # The interrupt comes while the Ractor is copying its message for the thread.
  def assert_waits_for_the_copy(wait, before_interrupt = "")
    assert_in_out_err(%w[-W0 -rtmpdir], <<~RUBY, %w[copied done], timeout: 60)
      class Slow
        def initialize(flag) = @flag = flag
        def initialize_copy(*) = File.write(@flag, "copying") && sleep(0.2) && File.write(@flag, "copied")
      end
      Dir.mktmpdir do |directory|
        flag = File.join(directory, "flag")
        ractor = Ractor.new(flag) { |path| Ractor.yield(Slow.new(path)) || :done }
        thread = Thread.handle_interrupt(Interrupt => :never) do
          Thread.new do
            Thread.handle_interrupt(Interrupt => :immediate) { #{wait} }
            File.read(flag)
          rescue Interrupt
            File.read(flag)
          end
        end
        Thread.pass until File.exist?(flag)
        #{before_interrupt}
        sleep 0.02
        thread.raise(Interrupt)
        puts thread.value, ractor.take
      end
    RUBY
  end
end
